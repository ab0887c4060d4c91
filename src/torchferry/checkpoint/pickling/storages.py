"""Which bytes of a nest's tensors go in which `data/N` of torch's zip."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from torchferry import _torch
from torchferry.checkpoint.disk import raw
from torchferry.tensors import aliasing


class Entry(NamedTuple):
    """One `data/N`. `gather` returns its storage or tensor, and is called late to hold only one copy at a time."""

    nbytes: int
    gather: Callable[[], Any]
    comment: bytes = b""

    def padded(self, data: memoryview) -> bytes | memoryview:
        return data if len(data) == self.nbytes else bytes(data).ljust(self.nbytes, b"\0")


class Slot(NamedTuple):
    entry: int
    offset: int
    stride: tuple[int, ...]


class Storages:
    """Assigns tensors to the zip's entries, taking each storage whole.

    If that would waste room or lose a view, `need_packing` is set, and `packed` returns a better plan.
    """

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.need_packing = False
        self._dense: list[torch.Tensor] = []
        self._whole: dict[int, tuple[int, torch.dtype]] = {}
        self._slots: dict[int, Slot] | None = None

    def slot_of(self, tensor: torch.Tensor) -> Slot:
        if self._slots is not None:
            if id(tensor) not in self._slots:  # an object made it while it was being pickled
                self._add_group([tensor])
            return self._slots[id(tensor)]
        self._dense.append(tensor)
        storage = _torch.untyped_storage(tensor)
        known = self._whole.get(storage._cdata)
        if known is None:
            nbytes = storage.nbytes()
            known = self._whole[storage._cdata] = len(self.entries), tensor.dtype
            self.entries.append(Entry(nbytes, lambda: storage))
            self.need_packing |= tensor.numel() * tensor.element_size() != nbytes or not tensor.is_contiguous()
        self.need_packing |= known[1] is not tensor.dtype or tensor.is_conj() or tensor.is_neg()
        return Slot(known[0], int(tensor.storage_offset()), tensor.stride())

    def packed(self) -> Storages:
        plan = Storages()
        for group in aliasing.alias_groups(self._dense):
            plan._add_group(group)
        return plan

    def _add_group(self, group: list[torch.Tensor]) -> None:
        self._dense += group  # kept alive, so that their ids stay theirs
        slots = self._slots = self._slots or {}
        plain = [view for view in group if not (view.is_conj() or view.is_neg())]
        shared = len(self.entries)
        if plain or len(group) > 1:
            packing = aliasing.Packing(group)
            widest = max(view.element_size() for view in group)
            self.entries.append(Entry(packing.nbytes + -packing.nbytes % widest, packing.gather))
        for view in group:
            if plain and view.dtype is plain[0].dtype and not (view.is_conj() or view.is_neg()):
                slots[id(view)] = Slot(shared, *packing.placements[id(view)])
                continue
            # Older torch cannot load conj or neg views, or one storage under two types. Write a plain copy for it,
            # and a note from which our loader rebuilds the view.
            comment = b""
            if len(group) > 1:
                offset, stride = packing.placements[id(view)]
                note = {"of": shared, "offset": offset, "stride": stride, "conj": view.is_conj(), "neg": view.is_neg()}
                comment = json.dumps(note).encode()
            slots[id(view)] = Slot(len(self.entries), 0, aliasing.contiguous_strides(view.shape))
            nbytes = view.numel() * view.element_size()
            self.entries.append(Entry(nbytes, functools.partial(raw.resolved, view), comment))
