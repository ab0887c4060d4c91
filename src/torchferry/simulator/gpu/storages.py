"""What a CUDA build can do with a GPU's storage: resize it, and share it with another process."""

from __future__ import annotations

from typing import Any

import torch

from torchferry._patch.ledger import Patches

_Storage: Any = torch.UntypedStorage


def install(patches: Patches) -> None:
    patches.wrap(_Storage, "resize_", _make_resize)
    patches.set(_Storage, "_share_cuda_", _share)
    patches.set(_Storage, "_new_shared_cuda", staticmethod(_open_shared))
    patches.set(_Storage, "_release_ipc_counter_cuda", staticmethod(lambda handle, *_, **__: _open_host(handle)))


def _rehome(storage: Any, host: Any) -> None:
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        torch.ops.torchferry_simulator.rehome(storage, host)


def _make_resize(original: Any) -> Any:
    def resize_(storage: Any, size: int) -> Any:
        if storage.device.type != "cuda":
            return original(storage, size)
        host = storage.cpu() if size and storage.nbytes() else _Storage()
        _rehome(storage, original(host, size))
        return storage

    return resize_


def _share(storage: Any) -> tuple[Any, ...]:
    """Move a storage into shared memory, and return the fields of torch.multiprocessing's CUDA handle."""
    handle = None
    if storage.nbytes():
        host = getattr(storage, "_shared_host", None)
        if host is None or host.data_ptr() != storage.data_ptr():
            host = storage._shared_host = storage.cpu()
        handle = host._share_filename_cpu_()
        if host.data_ptr() != storage.data_ptr():
            _rehome(storage, host)
        host._shared_incref()  # for the receiver, which may open it after this process has let go
    return storage.device.index, handle, storage.nbytes(), 0, handle, 0, None, False


def _open_host(handle: tuple[Any, ...]) -> Any:
    return _Storage._new_shared_filename_cpu(*handle)._shared_decref()


def _open_shared(index: int, handle: tuple[Any, ...], *rest: Any) -> Any:
    storage = _Storage(device=torch.device("cuda", index))
    storage._shared_host = _open_host(handle)
    _rehome(storage, storage._shared_host)
    return storage
