"""Where the bytes of a storage lie, and reading them when they are wanted."""

import contextlib
import ctypes
import os
import stat
import struct
import sys
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path

import torch

from fxsize.checkpoints.errors import MAX_HEADER_BYTES, Unreadable, damaged, too_large, truncated

_ZIP_LOCAL_HEADER = struct.Struct("<4s22xHH")


class Source:
    """One file. It stays open, so that a save which replaces it meanwhile cannot mix two checkpoints."""

    def __init__(self, path: Path) -> None:
        if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for ever
            raise Unreadable("is not a regular file. Copy the checkpoint to disk and give that path.")
        self.path = path
        self.file = open(path, "rb")  # noqa: SIM115
        self.size = os.fstat(self.file.fileno()).st_size
        self.byteorder = "little"
        self._identity = _identity(self.file)

    @contextlib.contextmanager
    def opened(self) -> Iterator[BufferedReader]:
        """The file. Shards, of which there may be hundreds, are closed between reads."""
        with open(self.path, "rb") if self.file.closed else contextlib.nullcontext(self.file) as file:
            if _identity(file) != self._identity:
                raise Unreadable("changed while it was being read. Wait until it is written, then load it again.")
            yield file


def _identity(file: BufferedReader) -> tuple[int, ...]:
    status = os.fstat(file.fileno())
    return status.st_ino, status.st_size, status.st_mtime_ns


class HeaderReader:
    """A file that gives out no more than a header's worth of bytes, whatever lengths it claims."""

    def __init__(self, file: BufferedReader) -> None:
        self._file = file
        self._left = MAX_HEADER_BYTES
        self.seek, self.tell, self.seekable = file.seek, file.tell, file.seekable
        self.ran_out = False

    def read(self, size: int = -1) -> bytes:
        if size > self._left:
            raise too_large()
        data = self._file.read(size if size >= 0 else 1 << 17)  # zipfile reads the last 64 KiB this way
        self._left -= len(data)
        self.ran_out = len(data) < size
        return data

    def readline(self) -> bytes:
        line = self._file.readline(self._left + 1)
        self._left -= len(line)
        if self._left < 0:
            raise too_large()
        self.ran_out = not line.endswith(b"\n")
        return line


@dataclass(eq=False)
class Storage:
    """A run of bytes that tensors view. It is at `start`, or in the zip `record`."""

    source: Source
    nbytes: int
    device: str | None
    start: int | None = None
    record: zipfile.ZipInfo | None = None

    @property
    def compressed(self) -> bool:
        """torch never compresses, but a file that was unpacked and zipped again still opens in it."""
        return self.record is not None and self.record.compress_type != zipfile.ZIP_STORED

    def verify(self) -> None:
        """Raise now what `read` would raise, while the model is still untouched."""
        with self.source.opened() as file:
            if self.compressed:
                self._inflate(file, 0, memoryview(bytearray()), to_the_end=True)
            else:
                self._locate(file)

    def read(self, offset: int, nbytes: int, dtype: torch.dtype) -> torch.Tensor:
        """A new flat CPU tensor that owns its memory."""
        data = torch.empty(nbytes // dtype.itemsize, dtype=dtype, device="cpu")
        self.read_into(data, offset)
        if nbytes and self.source.byteorder != sys.byteorder:
            data.untyped_storage().byteswap(dtype)
        return data

    def read_into(self, tensor: torch.Tensor, offset: int) -> None:
        """Fill a contiguous CPU tensor with the bytes as they are in the file."""
        if tensor.nbytes == 0:
            return
        if not (tensor.is_cpu and tensor.is_contiguous() and tensor.untyped_storage().data_ptr()):
            raise Unreadable("cannot be read into a tensor that has no memory. Load it outside any fake tensor mode.")
        memory = memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")
        with self.source.opened() as file:
            if self.compressed:
                self._inflate(file, offset, memory)
            else:
                file.seek(self._locate(file) + offset)
                if file.readinto(memory) != len(memory):
                    raise truncated("it ends inside a tensor")

    def _locate(self, file: BufferedReader) -> int:
        if self.start is None:
            assert self.record is not None
            self.start = record_start(file, self.record)
        if self.start + self.nbytes > self.source.size:
            raise truncated("it ends inside a tensor")
        return self.start

    def _inflate(self, file: BufferedReader, offset: int, memory: memoryview, to_the_end: bool = False) -> None:
        assert self.record is not None
        try:
            with zipfile.ZipFile(file) as archive, archive.open(self.record) as stream:
                stream.seek(offset)
                memory[:] = stream.read(len(memory))
                while to_the_end and stream.read(1 << 24):
                    pass
        except Exception as error:  # each decompressor has errors of its own
            raise damaged(f"its record {self.record.filename!r} does not unpack ({error})") from error


def record_start(file: BufferedReader, record: zipfile.ZipInfo) -> int:
    """Where an uncompressed record's data begins: after a local header, whose padding the directory omits."""
    file.seek(record.header_offset)
    header = file.read(_ZIP_LOCAL_HEADER.size)
    if len(header) < _ZIP_LOCAL_HEADER.size or not header.startswith(b"PK\x03\x04"):
        raise damaged(f"its record {record.filename!r} is not where its directory says")
    _, name_length, padding = _ZIP_LOCAL_HEADER.unpack(header)
    return record.header_offset + len(header) + name_length + padding
