"""When each kernel is put in place.

A Python kernel adds microseconds to every call of its operator. So those for 16-bit types wait until the script has
such a tensor, and those for large tensors until it has one of these.
"""

from __future__ import annotations

from typing import Any

import torch

from torchferry import _release, _torch
from torchferry._patch import factories, moves
from torchferry._patch.interceptor import Function, Stage, wrap_method
from torchferry._patch.kernels import register_kernels
from torchferry._patch.ledger import Patches
from torchferry.cuda.kernels import attention, convolutions, dropout, products, widening
from torchferry.cuda.kernels.pieces import WIDER
from torchferry.cuda.target import Target

_LARGE = 2**15  # elements of a weight or a batch, whose layers' results may be far larger


class Kernels:
    def __init__(self, patches: Patches, target: Target) -> None:
        self._patches, self._target = patches, target
        self._prepared: set[torch.dtype] = set()
        self._is_possible = _release.CAN_WRAP_KERNELS and target.pretend
        self._waits_for_size = self._is_possible and target.kind == "cpu"
        self._for_size = Patches()
        patches.on_undo(self._for_size.undo)
        if _release.CAN_WRAP_KERNELS and target.kind == "mps" and not target.redirects:
            attention.install(patches, target)
        if not target.pretend:
            return
        moves.add_handler(patches, self._on_move, Stage.OBSERVE, ["half", "bfloat16", "type"])
        factories.add_handler(patches, self._on_creation, Stage.OBSERVE)
        wrap_method(patches, _torch.TORCH._utils, "_rebuild_tensor", self._make_rebuild)
        if self._is_possible and target.kind in ("cpu", "mps"):
            dropout.install(patches, target)
            attention.install(patches, target)

    def prepare_for(self, dtype: torch.dtype) -> None:
        if dtype not in WIDER or dtype in self._prepared or not self._is_possible:
            return
        is_first, kind = not self._prepared, self._target.kind
        self._prepared.add(dtype)
        if dtype is torch.complex32:
            widening.install_for_complex(self._patches)
        if not is_first:
            return
        emulated = self._emulated_types()
        widening.install(self._patches, kind, emulated, lambda: self.prepare_for(torch.complex32))
        if emulated:
            self._install_for_size(emulated)
        for key in {"CPU", kind.upper()}:
            register_kernels(self._patches, key, products.with_a_result_type())

    def _emulated_types(self) -> set[torch.dtype]:
        if self._target.kind != "cpu":
            return set()
        able = self._target.capabilities
        native = {torch.float16: able.native_float16, torch.bfloat16: able.native_bfloat16}
        return {dtype for dtype, is_native in native.items() if not is_native}

    def _install_for_size(self, emulated: set[torch.dtype]) -> None:
        self._waits_for_size = False
        self._for_size.undo()  # or the new kernels would take the old ones for torch's own
        kernels = {**products.kernels(emulated), **convolutions.kernels(emulated)}
        register_kernels(self._for_size, "CPU", kernels, with_keyset=True)

    def _note(self, dtype: torch.dtype) -> None:
        self._target.types_named.add(dtype)
        self.prepare_for(dtype)

    def _note_size(self, tensor: Any) -> Any:
        if self._waits_for_size and type(tensor) in _torch.PLAIN_TENSORS and tensor.numel() >= _LARGE:
            self._install_for_size(set())
        return tensor

    def _on_move(self, move: moves.Move) -> bool:
        if (dtype := move.dtype or move.tensor.dtype) in WIDER:
            self._note(dtype)
        self._note_size(move.tensor)
        return False

    def _on_creation(self, call: factories.Creation) -> None:
        dtype = call.kwargs.get("dtype") or (torch.get_default_dtype() if call.source is None else call.source.dtype)
        if type(dtype) is torch.dtype and dtype in WIDER:
            self._note(dtype)
        elif call.args and str(getattr(call.args[0], "dtype", "") if call.source is None else "") == "float16":
            self._note(torch.float16)  # a numpy array
        if self._waits_for_size:
            call.afterwards += (self._note_size,)

    def _make_rebuild(self, original: Function) -> Function:
        def rebuild_tensor(storage: Any, *args: Any) -> Any:
            if storage.dtype in WIDER:
                self._note(storage.dtype)
            return original(storage, *args)

        return rebuild_tensor
