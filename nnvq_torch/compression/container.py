"""The outer form of a compressed file: magic, version, sizes and checksums around blocks."""

import io
import shutil
import zlib
from collections.abc import Callable, Iterator
from typing import IO

from nnvq_torch.compression.header import Header, Tile
from nnvq_torch.errors import DamagedError, InputError

MAGIC = b"NNVQ"
FORMAT_VERSION = 1
_FILE_SIZE_BYTES, _HEADER_SIZE_BYTES, _WORD = 6, 3, 4
_PREFIX = len(MAGIC) + 1 + _FILE_SIZE_BYTES + _HEADER_SIZE_BYTES


class ContainerWriter:
    """Gathers blocks in `spool`, since the header is known only once the input has ended."""

    def __init__(self, spool: IO[bytes]) -> None:
        self._spool, self._blocks = spool, 0

    def add(self, payload: bytes) -> None:
        """Append one block."""
        size = _bytes(len(payload), _WORD)
        self._spool.write(size + payload + _checksum(size, payload, seed=self._blocks))
        self._blocks += 1

    def finish(self, header: Header, target: IO[bytes]) -> None:
        """Write the whole file."""
        fields = header.to_bytes()
        if len(fields) >> 8 * _HEADER_SIZE_BYTES:
            raise InputError("the column names are past the limit of 16 MB")
        Header.parse(fields)  # never write what could not be read
        total = _PREFIX + len(fields) + _WORD + self._spool.tell()
        sizes = _bytes(total, _FILE_SIZE_BYTES) + _bytes(len(fields), _HEADER_SIZE_BYTES)
        start = MAGIC + bytes([FORMAT_VERSION]) + sizes + fields
        target.write(start + _checksum(start))
        self._spool.seek(0)
        shutil.copyfileobj(self._spool, target)


class ContainerReader:
    """A seekable compressed file whose size and header have been checked."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.size = file, file.seek(0, io.SEEK_END)
        file.seek(0)
        self.header = Header.parse(self._read_start())
        self._first_block = file.tell()
        if self.header.block_count * 2 * _WORD > self.size - self._first_block:
            raise DamagedError(f"its {self.size} bytes cannot hold the shape {self.header.shape}")

    def blocks(self, wanted: Callable[[Tile], bool] = bool) -> Iterator[tuple[Tile, bytes]]:
        """The checked payload of each wanted block. The others are not read."""
        position = self._first_block
        for index, tile in enumerate(self.header.tiles()):
            self._file.seek(position)
            size = self._file.read(_WORD)
            position += _number(size) + 2 * _WORD
            if position > self.size:
                raise DamagedError(f"block {index} runs past the end")
            if wanted(tile):
                payload = self._file.read(_number(size))
                if self._file.read(_WORD) != _checksum(size, payload, seed=index):
                    raise DamagedError(f"the checksum of block {index} does not match")
                yield tile, payload
        if position != self.size:
            raise DamagedError("its blocks do not fill it")

    def _read_start(self) -> bytes:
        """The header's bytes. Every format version will keep the layout around them."""
        prefix = self._file.read(_PREFIX)
        if not MAGIC.startswith(prefix[: len(MAGIC)]):
            raise InputError("it is not a compressed nnvq file, or its magic number is damaged")
        if len(prefix) < _PREFIX:
            raise InputError(f"it is truncated: it ends after {self.size} bytes")
        version, sizes = prefix[len(MAGIC)], prefix[len(MAGIC) + 1 :]
        total, size = _number(sizes[:_FILE_SIZE_BYTES]), _number(sizes[_FILE_SIZE_BYTES:])
        fields, stored = self._file.read(size), self._file.read(_WORD)
        sound = stored == _checksum(prefix, fields)
        if sound and version > FORMAT_VERSION:
            raise InputError(
                f"it has the newer format version {version}, but this release reads up to "
                f"{FORMAT_VERSION}: upgrade nnvq_torch"
            )
        if self.size < total and (sound or len(stored) < _WORD):
            raise InputError(f"it is truncated: it ends after {self.size} of {total} bytes")
        if not sound or version == 0:
            claim = f", and it claims format version {version}" * (version != FORMAT_VERSION)
            raise DamagedError(f"the checksum of its header does not match{claim}")
        if self.size > total:
            raise DamagedError(f"{self.size - total} bytes follow its end")
        return fields


def _bytes(number: int, size: int) -> bytes:
    return number.to_bytes(size, "little")


def _number(content: bytes) -> int:
    return int.from_bytes(content, "little")


def _checksum(*parts: bytes, seed: int = 0) -> bytes:
    for part in parts:
        seed = zlib.crc32(part, seed)
    return _bytes(seed, _WORD)
