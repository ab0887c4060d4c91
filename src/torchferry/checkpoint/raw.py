"""Moving bytes between tensors and files, with their checksums."""

from __future__ import annotations

import contextlib
import ctypes
import io
import mmap
import os
import threading
from collections.abc import Callable
from typing import Any, BinaryIO

from torchferry.checkpoint.checksums import crc32, crc32_combine
from torchferry.errors import DamagedCheckpointError

Progress = Callable[[int], object]  # called with the number of bytes done since the last call

_CACHED_BYTES = 1 << 20  # checksum this much at a time, while it is still in the processor's cache
_PARALLEL_BYTES = 1 << 21
_WRITTEN_AT_ONCE = 1 << 23
_FLUSHED_AT_ONCE = 1 << 25
_LIBC: Any = ctypes.CDLL(None) if os.name == "posix" else None
_READERS = min(os.cpu_count() or 1, 4)


def memory_at(address: int, count: int) -> memoryview:
    """A view of raw memory. The caller must keep the memory's owner alive."""
    return memoryview((ctypes.c_char * count).from_address(address)).cast("B") if count else memoryview(bytearray())


def _prefer_huge_pages(memory: memoryview) -> None:
    """Ask for huge pages, as numpy does: the page faults of fresh memory take longer than the read itself."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        skipped = -start % mmap.PAGESIZE
        _LIBC.madvise(ctypes.c_void_p(start + skipped), ctypes.c_size_t(len(memory) - skipped), mmap.MADV_HUGEPAGE)


def release_freed_memory(freed_bytes: int) -> None:
    """Return freed memory to the system. glibc does not reuse a freed aligned block, so copies would pile up."""
    if freed_bytes >= _PARALLEL_BYTES and hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)


class Sink:
    """A file that is being written, from any position and perhaps with no way to seek."""

    def __init__(self, file: BinaryIO, is_ours: bool, progress: Progress | None = None) -> None:
        self.position = 0
        self._file, self._progress = file, progress
        self._can_start_writeback = is_ours and hasattr(os, "posix_fadvise")
        self._pending = bytearray()
        self._written = self._written_back = 0

    def write(self, data: bytes | memoryview) -> None:
        self.position += len(data)
        if len(data) < _CACHED_BYTES:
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
        self._position = 0
        self._progress = progress

    def seekable(self) -> bool:
        return True

    def readable(self) -> bool:
        return True

    def close(self) -> None:
        """The file is the caller's to close."""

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
        if self._descriptor is not None and count < _PARALLEL_BYTES:
            return os.pread(self._descriptor, count, offset)
        buffer = bytearray(count)
        self._fill(offset, memoryview(buffer))
        return bytes(buffer)

    def require(self, offset: int, count: int) -> None:
        if offset < 0 or count < 0 or offset + count > self.size:
            raise DamagedCheckpointError(f"it is cut short: it has {self.size} bytes, and needs {offset + count}")

    def read_into(self, offset: int, memory: memoryview) -> int:
        """Fill `memory`, and return its CRC-32."""
        self.require(offset, len(memory))
        if len(memory) < _PARALLEL_BYTES or self._descriptor is None:
            checksum = self._fill(offset, memory)
        else:
            _prefer_huge_pages(memory)
            checksum = self._fill_in_parallel(offset, memory)
        if self._progress:
            self._progress(len(memory))
        return checksum

    def checksum(self, offset: int, count: int) -> int:
        """The CRC-32 of a range, in little memory."""
        scratch, checksum = memoryview(bytearray(min(count, _WRITTEN_AT_ONCE))), 0
        for start in range(0, count, _WRITTEN_AT_ONCE):
            part = scratch[: count - start]
            checksum = crc32_combine(checksum, self.read_into(offset + start, part), len(part))
        return checksum

    def _fill(self, offset: int, memory: memoryview) -> int:
        checksum = done = 0
        while done < len(memory):
            part = memory[done : done + _CACHED_BYTES]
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
        """Read in several threads: most of the time goes on page faults, which cores can handle in parallel."""
        share = -(-len(memory) // _READERS)
        parts = [memory[start : start + share] for start in range(0, len(memory), share)]
        outcomes: list[Any] = [None] * len(parts)

        def fill(number: int) -> None:
            try:
                outcomes[number] = self._fill(offset + number * share, parts[number])
            except Exception as error:
                outcomes[number] = error

        helpers = [threading.Thread(target=fill, args=(number,)) for number in range(1, len(parts))]
        for helper in helpers:
            helper.start()
        try:
            fill(0)
        finally:
            for helper in helpers:  # even after Ctrl-C: they write to memory that the caller is about to free
                helper.join()
        checksum = 0
        for part, outcome in zip(parts, outcomes, strict=True):
            if isinstance(outcome, Exception):
                raise outcome
            checksum = crc32_combine(checksum, outcome, len(part))
        return checksum
