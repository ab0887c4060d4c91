"""Turning a capture's steps into one straight-line Python function, which is the replay."""

from __future__ import annotations

import functools
from typing import Any

import torch

from torchferry import _torch
from torchferry.cuda.graphs.steps import Buffer, Step, View, leaves
from torchferry.errors import UnsupportedError

_Tensor = _torch.C._TensorBase


class Program:
    def __init__(self, steps: list[Step]) -> None:
        self._default_dtype = torch.get_default_dtype()
        kept = {view.buffer.kept for step in steps for view in (*step.operands(), *dict(step.results).values())}
        sizes = {storage: storage.nbytes() for storage in kept if storage is not None}
        with torch.inference_mode(False), _torch.C.DisableTorchFunction():
            self._run = _Writer(steps).function()  # its views make each storage as large as the steps need
        self._needed = {storage: storage.nbytes() for storage in sizes}
        _resize({storage: size for storage, size in sizes.items() if size != self._needed[storage]})

    def run(self) -> None:
        """Replay the steps below autograd and autocast, where they were recorded."""
        was_grad_enabled, default_dtype = torch.is_grad_enabled(), torch.get_default_dtype()
        # FSDP frees a gathered parameter by emptying its storage. On CUDA the graph would keep that memory.
        emptied = {storage: size for storage, needed in self._needed.items() if (size := storage.nbytes()) < needed}
        try:
            _resize({storage: self._needed[storage] for storage in emptied})
            if default_dtype is not self._default_dtype:
                torch.set_default_dtype(self._default_dtype)
            with (
                _torch.C.DisableTorchFunction(),
                _torch.C._DisableAutocast(),
                _torch.C._AutoDispatchBelowADInplaceOrView(),
            ):
                self._run()
        finally:
            _resize(emptied)
            _torch.C._set_grad_enabled(was_grad_enabled)
            if default_dtype is not self._default_dtype:
                torch.set_default_dtype(default_dtype)


def _resize(sizes: dict[Any, int]) -> None:
    for storage, size in sizes.items():
        storage.resize_(size)


class _Writer:
    """Writes the replay's source. Kept memory becomes constants, and the rest variables, deleted after last use."""

    def __init__(self, steps: list[Step]) -> None:
        self._steps = [step for step in steps if not _is_idle(step)]
        self._constants: dict[str, Any] = {}
        self._kept: dict[View, str] = {}
        self._variables: dict[Buffer, tuple[str, View]] = {}
        self._uses: dict[Buffer, set[View]] = {}
        self._last_use: dict[Buffer, int] = {}
        for number, step in enumerate(self._steps):
            for view in step.operands():
                self._uses.setdefault(view.buffer, set()).add(view)
                self._last_use[view.buffer] = number

    def function(self) -> Any:
        lines, is_grad_enabled = ["def replay():", "pass"], None
        for number, step in enumerate(self._steps):
            if step.is_grad_enabled is not is_grad_enabled:
                is_grad_enabled = step.is_grad_enabled
                lines.append(self._call(Step(_torch.C._set_grad_enabled, (is_grad_enabled,))))
            lines += self._statements(step)
            spent = {view.buffer for view in step.operands() if self._last_use[view.buffer] == number}
            lines += [f"del {self._variables[buffer][0]}" for buffer in spent if buffer.kept is None]
        # Named as a file of ours, so that findings blame the script's call of `replay`.
        exec(compile("\n ".join(lines), f"{__file__} (replay)", "exec"), self._constants)
        return self._constants.pop("replay")

    def _statements(self, step: Step) -> list[str]:
        call = self._call(step)
        wanted = [
            (path, view) for path, view in step.results if view.buffer.kept is not None or view.buffer in self._uses
        ]
        if len(wanted) == 1 and step.with_out and wanted[0][1].buffer.kept is not None:
            return [self._call(Step(step.with_out, step.args, {**step.kwargs, "out": wanted[0][1]}))]
        if len(wanted) == 1:
            return self._store(step, call + wanted[0][0], wanted[0][1])
        stores = [line for path, view in wanted for line in self._store(step, f"result{path}", view)]
        return [f"result = {call}", *stores, "del result"] if stores else [call]

    def _store(self, step: Step, value: str, view: View) -> list[str]:
        conform = self._constant(functools.partial(_conform, view, step.function))
        if not step.has_certain_shapes:
            value = f"{conform}({value})"
        if view.buffer.kept is not None:
            return [f"{self._constant(_Tensor.copy_)}({self._tensor(view)}, {value})"]
        name = f"tensor{len(self._variables)}"
        self._variables[view.buffer] = name, view
        check = f"if {name}.stride() != {view.stride}: {name} = {conform}({name})"
        return [f"{name} = {value}", *[check] * (self._uses[view.buffer] != {view})]

    def _call(self, step: Step) -> str:
        arguments = [*map(self._value, step.args), *(f"{name}={self._value(v)}" for name, v in step.kwargs.items())]
        return f"{self._constant(step.function)}({', '.join(arguments)})"

    def _value(self, value: Any) -> str:
        if isinstance(value, View):
            return self._tensor(value)
        if isinstance(value, Step):
            return self._call(value)
        if any(isinstance(leaf, View | Step) for _, leaf in leaves(value)):
            items = "".join(f"{self._value(item)}, " for item in value)
            if hasattr(value, "_make"):
                return f"{self._constant(type(value))}({items})"
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        return self._constant(value)

    def _tensor(self, view: View) -> str:
        if view.buffer.kept is not None:
            if view not in self._kept:
                self._kept[view] = self._constant(view.on(view.buffer.kept))
            return self._kept[view]
        name, whole = self._variables[view.buffer]
        if view == whole:
            return name
        if (view.dtype, view.is_conj, view.is_neg) == (whole.dtype, whole.is_conj, whole.is_neg):
            return f"{self._constant(_Tensor.as_strided)}({name}, {view.size}, {view.stride}, {view.offset})"
        return f"{self._constant(view.on)}({name}.untyped_storage())"

    def _constant(self, value: Any) -> str:
        self._constants[name := f"constant{id(value)}"] = value
        return name


def _is_idle(step: Step) -> bool:
    return step.only_allocates and all(view.buffer.kept is not None for _, view in step.results)


def _conform(view: View, function: Any, tensor: torch.Tensor) -> torch.Tensor:
    """Return a replay's result laid out as it was in the capture, since later steps address its memory."""
    if tensor.shape != view.size:
        problem = f"{function} gave shape {view.size} in the capture and {tuple(tensor.shape)} in a replay"
        raise UnsupportedError(f"{problem}. A CUDA graph needs fixed shapes.", operator=str(function))
    if tensor.stride() == view.stride and tensor.storage_offset() == view.offset:
        return tensor
    return view.on(tensor.new_empty(view.buffer.nbytes, dtype=torch.uint8).untyped_storage()).copy_(tensor)
