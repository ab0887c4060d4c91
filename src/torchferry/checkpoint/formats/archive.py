"""torch's zip container, with every byte of it under a checksum. docs/reference/checkpoints.md has the format."""

from __future__ import annotations

import json
import re
import struct
import threading
import zipfile
from collections.abc import Iterable
from typing import Any

from torchferry._files.explaining import with_cure
from torchferry.checkpoint.disk.checksums import crc32
from torchferry.checkpoint.disk.raw import Sink, Source
from torchferry.checkpoint.formats import other_formats
from torchferry.errors import CheckpointError, DamagedCheckpointError, UnsupportedCheckpointError

FORMAT_VERSION = 1
MAGIC = b"PK\x03\x04"

_LOCAL = struct.Struct("<4sHHHHHIIIHH")
_CENTRAL = struct.Struct("<4sHHHHHHIIIHHHHHII")
_END = struct.Struct("<4sHHHHIIH")
_END_64 = struct.Struct("<4sQHHIIQQQQ")
_LOCATOR_64 = struct.Struct("<4sIQI")
_IN_ZIP64 = 0xFFFFFFFF  # in a size or offset field, this means that the value is in the zip64 record
_DATE = 0x21  # 1980-01-01, so that equal contents give equal files
_ALIGNMENT = 64  # for torch.load(mmap=True)
_PADDING = b"FB"  # the id of the field that aligns an entry
_FOLDER = "archive/"
_PLAIN_FILE = 0o100644 << 16
# The largest believable compression ratio. Real weights hardly compress, but zeros do by a thousand to one.
_MAX_COMPRESSION_RATIO = 1100
_ALWAYS_UNPACKED_BYTES = 1 << 24
_TORCHS_FILES = re.compile(
    r"data\.pkl|data/[^/.]+|version|byteorder|gpu_indices|\.\w+|\.data/(version|serialization_id)"
)
_FINDERS_FILES = re.compile(r"^__MACOSX/|(^|/)\.DS_Store$")
_MODEL_FILES = (*other_formats.CHECKPOINT_SUFFIXES, "archive_format", "extern_modules")
_ENCRYPTED = 1


def write(sink: Sink, entries: Iterable[tuple[str, bytes | memoryview, bytes]], marks: dict[str, Any]) -> None:
    """Write a zip of (name, data, comment) entries. An entry's data may be freed once the next one is asked for."""
    directory, count, structure = bytearray(), 0, 0
    for short_name, data, comment in entries:
        name, offset, size, checksum = (_FOLDER + short_name).encode(), sink.position, len(data), crc32(data)
        is_large = size >= _IN_ZIP64 or offset >= _IN_ZIP64
        version, small_size = (45, _IN_ZIP64) if is_large else (20, size)
        extra = struct.pack("<HHQQ", 1, 16, size, size) if is_large else b""
        padding = -(offset + _LOCAL.size + len(name) + len(extra) + 4) % _ALIGNMENT
        extra += struct.pack("<2sH", _PADDING, padding) + bytes(padding)
        common = (version, 0, 0, 0, _DATE, checksum, small_size, small_size, len(name))
        header = _LOCAL.pack(MAGIC, *common, len(extra)) + name + extra
        sink.write(header)
        sink.write(data)
        del data
        structure = crc32(header, structure)
        extra = struct.pack("<HHQQQ", 1, 24, size, size, offset) if is_large else b""
        place = (len(extra), len(comment), 0, 0, _PLAIN_FILE, _IN_ZIP64 if is_large else offset)
        directory += _CENTRAL.pack(b"PK\x01\x02", 0x300 | version, *common, *place) + name + extra + comment
        count += 1
    start, length = sink.position, len(directory)
    if start + length >= _IN_ZIP64 or count >= 0xFFFF:
        directory += _END_64.pack(b"PK\x06\x06", _END_64.size - 12, 45, 45, 0, 0, count, count, length, start)
        directory += _LOCATOR_64.pack(b"PK\x06\x07", 0, start + length, 1)
    mark = {"torchferry": FORMAT_VERSION, **marks, "structure": "0" * 8}
    comment = json.dumps(mark).encode()
    short_count = min(count, 0xFFFF)
    directory += _END.pack(
        b"PK\x05\x06", 0, 0, short_count, short_count, min(length, _IN_ZIP64), min(start, _IN_ZIP64), len(comment)
    )
    directory += comment[:-10]
    sink.write(bytes(directory) + b'%08x"}' % crc32(directory, structure))
    sink.flush()


def peek_at_marks(source: Source) -> dict[str, Any]:
    """Return our zip comment from a file's last bytes, unverified, or {} if it does not end with one."""
    tail = source.read_at(max(source.size - 256, 0), min(source.size, 256))
    try:
        return dict(json.loads(tail[tail.rindex(b'{"torchferry"') :]))
    except ValueError:
        return {}


class Archive:
    """Reads a zip that torch or torchferry wrote. Entries are named without the zip's top-level folder."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._unpacking = threading.Lock()
        try:
            self._zip = zipfile.ZipFile(source)
        except (zipfile.BadZipFile, NotImplementedError, ValueError, struct.error, OverflowError) as error:
            raise DamagedCheckpointError(f"it is cut short, or its zip directory is damaged ({error})") from None
        listed = {
            info.filename: info
            for info in self._zip.infolist()
            if not info.filename.endswith("/") and not _FINDERS_FILES.search(info.filename)
        }
        self.marks = self._read_marks()
        self.is_repacked = False
        self._starts: dict[zipfile.ZipInfo, int] = {}
        self._locate_data()
        root = min((name[:-8] for name in listed if name.rpartition("/")[2] == "data.pkl"), key=len, default="")
        self._entries = {
            name[len(root) :]: info
            for name, info in listed.items()
            if name.startswith(root) and _TORCHS_FILES.fullmatch(name, len(root))
        }
        self.other_files = sorted(listed.keys() - {root + name for name in self._entries})
        is_torchs = "data.pkl" in self._entries and (
            not self.other_files or not self._entries.keys().isdisjoint({"version", ".data/version"})
        )
        if not is_torchs or any(name.endswith(_MODEL_FILES) for name in self.other_files):
            raise other_formats.error_for_zip(list(listed))
        end = source.read_at(source.size - len(self._zip.comment) - _END.size, 4)
        self.has_more_after_it = source.is_whole_file and end != b"PK\x05\x06"
        methods = {info.compress_type for info in self._entries.values()}
        self.torch_can_open = bool(root) and methods <= {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}
        # torch.serialization.set_crc32_options(False) writes zeros.
        self.has_checksums = bool(self.marks) or self._entries["data.pkl"].CRC != 0
        if "byteorder" in self._entries and self.read("byteorder") != b"little":
            problem = "it was written on a big-endian machine"
            raise with_cure(UnsupportedCheckpointError, problem, "Open it with torch.load")

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def names(self) -> list[str]:
        return list(self._entries)

    def size(self, name: str) -> int:
        return self._entries[name].file_size

    def comment(self, name: str) -> bytes:
        return self._entries[name].comment if self.marks and not self.is_repacked else b""

    def read(self, name: str) -> bytes:
        data = bytearray(self.size(name))
        if not self.read_into(name, memoryview(data)):
            raise DamagedCheckpointError(f"the checksum of its {name} is wrong")
        return bytes(data)

    def read_into(self, name: str, memory: memoryview) -> bool:
        """Read an entry into `memory`. Returns False if it is damaged."""
        info = self._entries[name]
        if info.compress_type == zipfile.ZIP_STORED:
            return self._source.read_into(self._starts[info], memory) == info.CRC or not self.has_checksums
        try:
            with self._unpacking, self._zip.open(info) as packed:
                return packed.readinto(memory) == len(memory) and not packed.read(1)  # type: ignore[attr-defined]
        except MemoryError:
            raise
        except NotImplementedError:
            raise other_formats.unsupported("compressed by a method that Python lacks", "Unpack it first") from None
        except Exception:  # each decompressor has errors of its own
            return False

    def is_sound(self, name: str) -> bool:
        info = self._entries[name]
        if info.compress_type != zipfile.ZIP_STORED:
            return self.read_into(name, memoryview(bytearray(info.file_size)))
        return not self.has_checksums or self._source.checksum(self._starts[info], info.file_size) == info.CRC

    def _read_marks(self) -> dict[str, Any]:
        """Parse our zip comment. Either of two keys identifies it, so one flipped byte cannot turn the checks off."""
        comment = self._zip.comment
        if not (b'{"torchferry"' in comment or b'"structure": "' in comment):
            tail = self._source.read_at(max(self._source.size - 256, 0), min(self._source.size, 256))
            end = tail.rfind(b"PK\x05\x06")
            is_cut = end >= 0 and int.from_bytes(tail[end + _END.size - 2 : end + _END.size], "little") > len(comment)
            if is_cut or tail[-24:-10] == b'"structure": "':
                raise DamagedCheckpointError("it is cut short, or the end of its zip directory is damaged")
            return {}
        try:
            marks = json.loads(comment)
            if int(marks["torchferry"]) < 1:
                raise ValueError
        except (ValueError, KeyError, TypeError, RecursionError):
            raise DamagedCheckpointError("it is cut short, or its format mark is damaged") from None
        return marks

    def _error_for_hidden_start(self, offset: int) -> CheckpointError:
        """Return the error for bytes before the first entry. zipfile reads a file's last zip, and skips the rest."""
        before = self._source.read_at(max(offset - 256, 0), min(offset, 256))
        if b"PK\x05\x06" in before:
            return other_formats.unsupported("several checkpoints, one after another", "Save each to a file of its own")
        return DamagedCheckpointError("it is cut short, or its zip directory is damaged")

    def _locate_data(self) -> None:
        structure = end = 0
        for info in sorted(self._zip.infolist(), key=lambda info: info.header_offset):
            name, offset = info.filename, info.header_offset
            if offset and not end:
                raise self._error_for_hidden_start(offset)
            header = self._source.read_at(offset, min(256, self._source.size - offset))
            if offset < end or len(header) < _LOCAL.size or not header.startswith(MAGIC):
                raise DamagedCheckpointError(f"the zip header of its {name} is damaged")
            if info.flag_bits & header[6] & _ENCRYPTED:
                raise other_formats.unsupported("an encrypted zip archive", "Unpack it first")
            length = _LOCAL.size + sum(struct.unpack_from("<HH", header, _LOCAL.size - 4))
            structure = crc32(header[:length], structure)
            self._starts[info], end = offset + length, offset + length + info.compress_size
            room = info.compress_size * (1 if info.compress_type == zipfile.ZIP_STORED else _MAX_COMPRESSION_RATIO)
            if info.compress_type in (zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA):  # these can truly exceed the ratio
                room += _ALWAYS_UNPACKED_BYTES
                if info.file_size > room:
                    raise other_formats.unsupported("compressed by more than a thousand to one", "Unpack it first")
            if info.file_size > room or end > self._source.size:
                raise DamagedCheckpointError(f"its {name} claims {info.file_size} bytes, which the file cannot hold")
            # Two signs are needed, so that one damaged byte cannot pass for another tool's work.
            is_padded = _PADDING in header[_LOCAL.size :][: len(name) + 22]
            if not is_padded and ((offset + length) % _ALIGNMENT or info.date_time[0] != 1980):
                self.is_repacked = True
        if self.marks:
            structure = crc32(self._source.read_at(end, max(self._source.size - end - 10, 0)), structure)
            if self.marks.get("structure") != f"{structure:08x}" and not self.is_repacked:
                raise DamagedCheckpointError("the checksum of its zip directory is wrong")
            if int(version := self.marks["torchferry"]) > FORMAT_VERSION:
                problem = f"it has format version {version}, and this torchferry reads up to {FORMAT_VERSION}"
                raise with_cure(UnsupportedCheckpointError, problem, "Upgrade torchferry, or open it with torch.load")
