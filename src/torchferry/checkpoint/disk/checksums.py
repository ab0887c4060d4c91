"""CRC-32. zlib-ng is a dependency, but `run` may lend torchferry to another environment's Python, which lacks it."""

from __future__ import annotations

try:
    from zlib_ng.zlib_ng import crc32, crc32_combine
except ImportError:
    from zlib import crc32

    def crc32_combine(first: int, second: int, length: int) -> int:  # type: ignore[misc]
        zeros = bytes(length)
        return crc32(zeros, first) ^ crc32(zeros) ^ second


__all__ = ["crc32", "crc32_combine"]
