"""Moving bytes between tensors and files, with their checksums."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import io
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, BinaryIO

import torch

from torchferry.checkpoint.disk import pages
from torchferry.checkpoint.disk.checksums import crc32, crc32_combine
from torchferry.errors import DamagedCheckpointError

Progress = Callable[[int], object]  # called with the number of bytes done since the last call

PAGE_BYTES = 1 << 12  # a smaller read gains nothing from advice, or from being made in place
_BUFFERED_BYTES = 1 << 20  # smaller writes are joined
_CACHED_BYTES = 1 << 21  # checksum this much at a time, while it is still in the processor's cache
_WRITTEN_AT_ONCE = 1 << 23
_FLUSHED_AT_ONCE = 1 << 25
_SPLIT_BYTES = 1 << 25  # a read of this size is shared between threads
_THREADS = min(os.cpu_count() or 1, 4)


def in_threads(jobs: Sequence[Callable[[], Any]]) -> list[Any]:
    """Run jobs in threads and return their results. No thread outlives the call, so their memory may then be freed."""
    waiting = enumerate(jobs)
    helpers: list[Future[dict[int, Any]]] = []

    def work() -> dict[int, Any]:  # a future for each job would add a tenth to a load
        try:
            return {number: job() for number, job in waiting}
        finally:
            list(waiting)  # after a failure, nobody starts another

    with ThreadPoolExecutor(_THREADS) as pool:
        with contextlib.suppress(RuntimeError):  # no thread can start, so this one does the rest
            helpers += (pool.submit(work) for _ in range(min(_THREADS, len(jobs)) - 1))
        results = work()
    for helper in helpers:
        results |= helper.result()
    return [results[number] for number in range(len(jobs))]


def memory_at(address: int, count: int) -> memoryview:
    """Return a view of raw memory. The caller must keep the memory's owner alive."""
    return memoryview((ctypes.c_char * count).from_address(address)).cast("B") if count else memoryview(bytearray())


def memory_of(host: Any) -> memoryview:
    """Return a view of the bytes of a storage or a contiguous tensor on the CPU."""
    count = host.numel() * host.element_size() if isinstance(host, torch.Tensor) else host.nbytes()
    return memory_at(host.data_ptr(), count)


def resolved(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor's values as a contiguous CPU tensor, with lazy conj and neg applied."""
    return tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()


def with_bytes(tensor: torch.Tensor, use: Callable[[memoryview], Any]) -> Any:
    """Call `use` with a dense tensor's values, which are valid only during the call."""
    values = resolved(tensor)
    count, is_copy = values.numel() * values.element_size(), values.data_ptr() != tensor.data_ptr()
    result = use(memory_at(values.data_ptr(), count))
    del values
    pages.release_freed(count * is_copy)
    return result


class Sink:
    """Writes to a file from its current position on, joining small writes. It counts bytes, and never seeks."""

    def __init__(self, file: BinaryIO, is_ours: bool, progress: Progress | None = None) -> None:
        self.position = 0
        self._file, self._progress = file, progress
        self._can_start_writeback = is_ours and hasattr(os, "posix_fadvise")
        self._pending = bytearray()
        self._written = self._written_back = 0

    def write(self, data: bytes | memoryview) -> None:
        self.position += len(data)
        if len(data) < _BUFFERED_BYTES:
            self._pending += data
            if len(self._pending) >= _WRITTEN_AT_ONCE:
                self.flush()
            return
        self.flush()
        for start in range(0, len(data), _WRITTEN_AT_ONCE):
            self._write_all(memoryview(data)[start : start + _WRITTEN_AT_ONCE])

    def flush(self) -> None:
        pending, self._pending = self._pending, bytearray()
        self._write_all(memoryview(pending))

    def _write_all(self, data: memoryview) -> None:
        count = len(data)
        while data:
            written = self._file.write(data)  # an unbuffered file may take only a part
            data = data[len(data) if written is None else written :]
        if self._progress:
            self._progress(count)
        self._written += count
        # Whole blocks only: appending to a page that is being written to the disk would block.
        ready = self._written - self._written % _FLUSHED_AT_ONCE
        if self._can_start_writeback and ready > self._written_back:
            # This starts the disk's work now, so that the final fsync has little left to wait for.
            with contextlib.suppress(OSError):
                os.posix_fadvise(
                    self._file.fileno(), self._written_back, ready - self._written_back, os.POSIX_FADV_DONTNEED
                )
            self._written_back = ready


class Source(io.RawIOBase):
    """Reads a file from its current position on. It never reads or allocates more bytes than the file has."""

    def __init__(self, file: Any, is_ours: bool, progress: Progress | None = None) -> None:
        self._file = file if getattr(file, "seekable", bool)() else io.BytesIO(file.read())
        self._start = self._file.tell()
        self._file.seek(0, os.SEEK_END)
        self.size = self._file.tell() - self._start
        self._descriptor = file.fileno() if is_ours and self._file is file and hasattr(os, "preadv") else None
        self.is_thread_safe = self._descriptor is not None
        self.is_whole_file = is_ours
        self._position = 0
        self._progress = progress

    def seekable(self) -> bool:
        return True

    def readable(self) -> bool:
        return True

    def close(self) -> None:
        """Do nothing: the file is the caller's to close."""

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self.size)[whence]
        if position < 0:
            raise OSError("cannot seek before the start")
        self._position = position
        return position

    def read(self, count: int = -1) -> bytes:
        left = max(self.size - self._position, 0)
        data = self.read_at(self._position, left if count < 0 else min(count, left)) if left else b""
        self._position += len(data)
        return data

    def read_at(self, offset: int, count: int) -> bytes:
        self.require(offset, count)
        if self._descriptor is not None and count < _CACHED_BYTES:
            return os.pread(self._descriptor, count, offset)
        buffer = bytearray(count)
        self._fill(offset, memoryview(buffer))
        return bytes(buffer)

    def leave_at(self, offset: int) -> None:
        """Seek the caller's file to `offset`, so that the caller can read whatever follows the checkpoint."""
        self._file.seek(self._start + offset)

    def require(self, offset: int, count: int) -> None:
        if offset < 0 or count < 0 or offset + count > self.size:
            raise DamagedCheckpointError(f"it is cut short: it has {self.size} bytes, and needs {offset + count}")

    def read_into(self, offset: int, memory: memoryview) -> int:
        """Fill `memory`, and return its CRC-32."""
        self.require(offset, count := len(memory))
        if count < PAGE_BYTES and len(data := self.read_at(offset, count)) == count:
            memory[:], checksum = data, crc32(data)
        else:
            pages.prefer_huge(memory)
            is_split = count >= _SPLIT_BYTES and self.is_thread_safe
            checksum = self._fill_in_parallel(offset, memory) if is_split else self._fill(offset, memory)
        if self._progress:
            self._progress(count)
        return checksum

    def checksum(self, offset: int, count: int) -> int:
        """Return the CRC-32 of a range, using little memory."""
        scratch, checksum = memoryview(bytearray(min(count, _WRITTEN_AT_ONCE))), 0
        for start in range(0, count, _WRITTEN_AT_ONCE):
            part = scratch[: count - start]
            checksum = crc32_combine(checksum, self.read_into(offset + start, part), len(part))
        return checksum

    def _fill(self, offset: int, memory: memoryview) -> int:
        checksum = done = 0
        while done < len(memory):
            part = memory[done : done + _CACHED_BYTES]
            pages.fault_in(part)
            if self._descriptor is not None:
                count = os.preadv(self._descriptor, [part], offset + done)
            else:
                self._file.seek(self._start + offset + done)
                data = self._file.read(len(part))
                part[: (count := len(data))] = data
            if not count:
                raise DamagedCheckpointError("it shrank while it was being read")
            checksum, done = crc32(part[:count], checksum), done + count
        return checksum

    def _fill_in_parallel(self, offset: int, memory: memoryview) -> int:
        share = -(-len(memory) // _THREADS)
        parts = {start: memory[start : start + share] for start in range(0, len(memory), share)}
        outcomes = in_threads([functools.partial(self._fill, offset + at, part) for at, part in parts.items()])
        checksum = 0
        for part, outcome in zip(parts.values(), outcomes, strict=True):
            checksum = crc32_combine(checksum, outcome, len(part))
        return checksum
