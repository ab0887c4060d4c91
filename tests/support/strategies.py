"""Random nests of tensors that alias one another, and what it means for two nests to be the same."""

import itertools

import torch
from hypothesis import strategies as st

from torchferry import tensors
from torchferry.tensors import aliasing

DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.uint8, torch.complex64)


@st.composite
def views_of(draw, base):
    view = base
    for kind in draw(
        st.lists(st.sampled_from(["slice", "slice", "transpose", "select", "expand", "conj"]), max_size=3)
    ):
        axis = draw(st.integers(0, max(view.dim() - 1, 0)))
        if kind == "slice" and view.dim():
            start, length = draw(st.integers(0, view.shape[axis])), draw(st.integers(0, 40))
            view = view[(slice(None),) * axis + (slice(start, start + length, draw(st.integers(1, 3))),)]
        elif kind == "select" and view.dim() and view.shape[axis]:
            view = view.select(axis, draw(st.integers(0, view.shape[axis] - 1)))
        elif kind == "transpose" and view.dim() > 1:
            view = view.transpose(0, -1)
        elif kind == "expand":
            view = view[None].expand(2, *view.shape)
        elif kind == "conj":
            view = view.conj()
    view = view.detach()
    if view.is_floating_point() and draw(st.booleans()):
        return torch.nn.Parameter(view) if draw(st.booleans()) else view.requires_grad_()
    return view


@st.composite
def aliased_nests(draw, dtypes=DTYPES):
    pool = []
    for _ in range(draw(st.integers(1, 3))):
        shape = draw(st.sampled_from([(), (5,), (3, 4), (40, 60), (2000,)]))
        dtype = draw(st.sampled_from(dtypes))
        base = (torch.randn(shape, dtype=dtype if dtype.is_complex else None).mul(20)).to(dtype)
        pool += draw(st.lists(views_of(base), min_size=1, max_size=4))
    leaves = st.sampled_from(range(len(pool))).map(pool.__getitem__)
    plain = st.one_of(st.integers(), st.text(max_size=3), st.none(), st.floats(allow_nan=False))
    nest = st.recursive(
        st.one_of(leaves, leaves, plain),
        lambda inner: st.one_of(
            st.lists(inner, max_size=3),
            st.lists(inner, max_size=3).map(tuple),
            st.dictionaries(st.sampled_from(["a", "b", "é", 7]), inner, max_size=3),
        ),
        max_leaves=6,
    )
    return {"nest": draw(nest), "all": pool}


def addresses(tensor):
    offsets = torch.tensor(tensor.data_ptr())
    for length, step in zip(tensor.shape, tensor.stride(), strict=True):
        offsets = offsets[..., None] + torch.arange(length) * step * tensor.element_size()
    return offsets.flatten()


def assert_same_nest(actual, expected, flags=True):
    assert tensors.map_tensors(actual, lambda _: "tensor") == tensors.map_tensors(expected, lambda _: "tensor")
    ours, theirs = dict(tensors.named_tensors(actual)), dict(tensors.named_tensors(expected))
    pairs = [(ours[path], theirs[path]) for path in theirs if path in ours]
    assert len(pairs) >= len({id(tensor) for tensor in theirs.values()})
    for new, old in pairs:
        assert (new.dtype, new.shape) == (old.dtype, old.shape) and new.tolist() == old.tolist()
        assert new.requires_grad == old.requires_grad and (not flags or type(new) is type(old))
    for (new, old), (new_other, old_other) in itertools.combinations(pairs, 2):
        assert (new is new_other) == (old is old_other)
        if old.numel() and old_other.numel():
            shares = aliasing.storage_id(old) == aliasing.storage_id(old_other)
            assert (aliasing.storage_id(new) == aliasing.storage_id(new_other)) == shares
            assert torch.equal(
                torch.isin(addresses(new), addresses(new_other)), torch.isin(addresses(old), addresses(old_other))
            )
