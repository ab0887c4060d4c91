"""Which tensors share a storage, and how to copy them so that they still do."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from torchferry import _torch

# Gaps of up to this many bytes are copied too, so that small views keep their offsets.
_SLACK_BYTES = 1024
_HAS_NESTED = hasattr(torch.Tensor, "is_nested")


def is_dense(tensor: torch.Tensor) -> bool:
    """Return whether the tensor is an ordinary strided view of one storage that holds data."""
    return (
        tensor.layout is torch.strided
        and not (tensor.is_quantized or tensor.is_meta or (_HAS_NESTED and tensor.is_nested))
        and not is_lazy(tensor)
        and (type(tensor) is torch.Tensor or not wraps_other_tensors(type(tensor)))
    )


def is_lazy(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, _torch.TORCH.nn.parameter.UninitializedTensorMixin)


def wraps_other_tensors(kind: type) -> bool:
    return getattr(kind, "__torch_dispatch__", None) is not getattr(torch.Tensor, "__torch_dispatch__", None)


def storage_id(tensor: torch.Tensor) -> int:
    return _torch.untyped_storage(tensor)._cdata


def alias_groups(tensors: Iterable[torch.Tensor]) -> list[list[torch.Tensor]]:
    """Group the distinct tensors by storage. Each that is not dense gets its own group."""
    groups: dict[Any, dict[int, torch.Tensor]] = {}
    for tensor in tensors:
        groups.setdefault(storage_id(tensor) if is_dense(tensor) else ("alone", id(tensor)), {})[id(tensor)] = tensor
    return [list(group.values()) for group in groups.values()]


def storage_bytes(storage: Any) -> torch.Tensor:
    """View a whole untyped storage as a flat uint8 tensor."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def extent(size: Sequence[int], stride: Sequence[int]) -> int:
    """Count the elements between a view's first and last, both included."""
    count = 1
    for n, step in zip(size, stride, strict=True):  # twice as quick as `sum`, which a load of many tensors feels
        count += (n - 1) * step
    return 0 if 0 in size else count


def contiguous_strides(size: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(max(n, 1) for n in size[axis + 1 :]) for axis in range(len(size)))


class Placement(NamedTuple):
    """Where a view lies in a packed storage, in its own elements."""

    offset: int
    stride: tuple[int, ...]


@dataclass
class _Cluster:
    """Views whose byte ranges touch."""

    start: int
    end: int
    views: list[torch.Tensor] = field(default_factory=list)


class Packing:
    """A compact storage for views of one storage, in which they overlap exactly as they did.

    With `whole`, nothing is left out, so that every offset and stride stays as it is.
    """

    def __init__(self, views: Sequence[torch.Tensor], whole: bool = False) -> None:
        self.nbytes = 0
        self.placements = {id(view): Placement(0, view.stride()) for view in views}
        self._source = storage_bytes(_torch.untyped_storage(views[0]))
        self._alignment = max(view.element_size() for view in views)
        self._pieces: list[tuple[int, torch.Tensor]] = []
        if whole:
            self._add_span(_Cluster(0, len(self._source), list(views)))
            return
        for cluster in self._clusters(views):
            distinct = list({_geometry(view): view for view in cluster.views}.values())
            needed = sum(view.numel() * view.element_size() for view in distinct)
            if cluster.end - cluster.start > 2 * needed + _SLACK_BYTES and _are_disjoint(distinct):
                self._add_each_alone(distinct, cluster.views)
            else:
                self._add_span(cluster)

    def gather(self) -> torch.Tensor:
        """Return the packed bytes, on the views' device. Where they lie in one run, this copies nothing."""
        if len(self._pieces) == 1 and self._pieces[0][1].dim() == 1:
            return self._pieces[0][1]
        packed = torch.zeros(self.nbytes, dtype=torch.uint8, device=self._source.device)
        for start, piece in self._pieces:
            packed[start : start + piece.numel()].view(piece.shape).copy_(piece)
        return packed

    def _clusters(self, views: Sequence[torch.Tensor]) -> list[_Cluster]:
        clusters = [_Cluster(0, 0)]
        for view in sorted(views, key=lambda view: view.storage_offset() * view.element_size()):
            if view.numel():
                start = int(view.storage_offset()) * view.element_size()
                end = start + extent(view.shape, view.stride()) * view.element_size()
                if start > clusters[-1].end + _SLACK_BYTES:
                    clusters.append(_Cluster(start - start % self._alignment, end))
                clusters[-1].end = max(clusters[-1].end, end)
                clusters[-1].views.append(view)
        return [cluster for cluster in clusters if cluster.views]

    def _append(self, piece: torch.Tensor) -> int:
        start = self.nbytes + -self.nbytes % self._alignment
        self._pieces.append((start, piece))
        self.nbytes = start + piece.numel()
        return start

    def _add_span(self, cluster: _Cluster) -> None:
        shift = self._append(self._source[cluster.start : cluster.end]) - cluster.start
        for view in cluster.views:
            self.placements[id(view)] = Placement(
                int(view.storage_offset()) + shift // view.element_size(), view.stride()
            )

    def _add_each_alone(self, distinct: list[torch.Tensor], views: list[torch.Tensor]) -> None:
        placed = {}
        for view in distinct:
            width = view.element_size()
            strides = [*(step * width for step in view.stride()), 1]
            start = self._append(self._source.as_strided([*view.shape, width], strides, view.storage_offset() * width))
            placed[_geometry(view)] = Placement(start // width, contiguous_strides(view.shape))
        self.placements.update({id(view): placed[_geometry(view)] for view in views})


def _geometry(view: torch.Tensor) -> tuple[Any, ...]:
    return view.element_size(), view.storage_offset(), view.shape, view.stride()


def _are_disjoint(views: Sequence[torch.Tensor]) -> bool:
    """Return whether no element is reached twice, within a view or between two. False if their widths differ."""
    if len({view.element_size() for view in views}) > 1:
        return False
    if len(views) == 1:
        reach = 1
        for step, n in sorted((step, n) for n, step in zip(views[0].shape, views[0].stride(), strict=True) if n > 1):
            if step < reach:
                return False
            reach += (n - 1) * step
        return True
    reached = []
    for view in views:
        positions = torch.tensor(view.storage_offset(), device="cpu")
        for n, step in zip(view.shape, view.stride(), strict=True):
            positions = positions[..., None] + torch.arange(n, device="cpu") * step
        reached.append(positions.flatten())
    return len(torch.cat(reached).unique()) == sum(map(len, reached))


def reinterpret(data: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """View flat bytes as elements of a type."""
    if not data.numel():
        return torch.empty(0, dtype=dtype, device=data.device)
    width = torch.empty(0, dtype=dtype, device="cpu").element_size()
    return data[: len(data) - len(data) % width].view(dtype)


def view_in(
    data: torch.Tensor, dtype: torch.dtype, size: Sequence[int], at: Placement, conj: bool = False, neg: bool = False
) -> torch.Tensor:
    """Return a strided view of flat bytes. `conj` and `neg` are torch's lazy sign bits."""
    flat = reinterpret(data, dtype)
    view = flat.as_strided(size, at.stride, flat.storage_offset() + at.offset)
    view = view.conj() if conj else view
    return (torch._neg_view(view) if neg else view).detach()


def copy_group(
    views: Sequence[torch.Tensor], device: torch.device, retype: dict[torch.dtype, torch.dtype], whole: bool
) -> list[torch.Tensor]:
    """Return detached copies of dense views of one storage, as views of one new storage.

    `retype` must cover all of the views or none, and change their widths by one ratio.
    """
    packing = Packing(views, whole)
    data = packing.gather()
    old = views[0].dtype
    if old in retype:
        if old.is_complex:  # converted by parts, so that its real views stay in step
            old, new = (torch.empty(0, dtype=kind, device="cpu").real.dtype for kind in (old, retype[old]))
        else:
            new = retype[old]
        data = reinterpret(data, old).to(new, copy=True).view(torch.uint8).to(device)
    elif all(view.dtype in _torch.WIDE_TYPES for view in views):  # `run` tells by the type where such memory goes
        data = reinterpret(data, torch.float64).to(device, copy=True).view(torch.uint8)
    else:
        data = data.to(device, copy=True)
    return [
        view_in(data, retype.get(v.dtype, v.dtype), v.shape, packing.placements[id(v)], v.is_conj(), v.is_neg())
        for v in views
    ]


def write_through(view: torch.Tensor, values: torch.Tensor) -> None:
    """Copy `values` into `view`, even where an expanded axis makes its elements share memory."""
    once = tuple(slice(None) if step else slice(1) for step in view.stride())
    view[once].copy_(values[once])
