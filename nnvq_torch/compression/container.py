"""The outer form of a compressed file: magic, version, sizes and checksums around blocks."""

import io
import shutil
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import IO

from nnvq_torch.compression.header import FORMAT_VERSION, Header, inflate
from nnvq_torch.data.source import Tile
from nnvq_torch.errors import DamagedError, InputError

MAGIC = b"NNVQ"
MAX_ATTACHMENT_BYTES = 1 << 29
_ATTACHMENT_SEED = 0xFFFFFFFF  # of its checksum, which no block's index reaches
_FILE_SIZE_BYTES, _HEADER_SIZE_BYTES, _WORD = 6, 3, 4
_PREFIX = len(MAGIC) + 1 + _FILE_SIZE_BYTES + _HEADER_SIZE_BYTES


class ContainerWriter:
    """Gathers blocks in `spool`, since the header is known only once the input has ended."""

    def __init__(self, spool: IO[bytes]) -> None:
        self._spool, self._blocks = spool, 0

    def add(self, payload: bytes) -> None:
        """Append one block."""
        self._spool.write(_framed(payload, self._blocks))
        self._blocks += 1

    def blocks(
        self, header: Header, wanted: Callable[[Tile], bool]
    ) -> Iterator[tuple[Tile, bytes]]:
        """The blocks that were added, as `ContainerReader.blocks` will give them."""
        return _blocks(self._spool, 0, self._spool.seek(0, io.SEEK_END), header, wanted)

    def finish(self, header: Header, target: IO[bytes]) -> None:
        """Write the whole file."""
        target.write(_start(header, self._spool.seek(0, io.SEEK_END)))
        self._spool.seek(0)
        shutil.copyfileobj(self._spool, target)


class ContainerReader:
    """A seekable compressed file whose size and header have been checked."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.size = file, file.seek(0, io.SEEK_END)
        file.seek(0)
        self.header = Header.parse(*self._read_start())
        if self.header.has_attachment:
            packed = _read_framed(file, self.size, _ATTACHMENT_SEED, "its attachment")
            self.header = replace(self.header, attachment=inflate(packed, MAX_ATTACHMENT_BYTES))
        self._first_block = file.tell()
        if self.header.block_count * 2 * _WORD > self.size - self._first_block:
            raise DamagedError(f"its {self.size} bytes cannot hold the shape {self.header.shape}")

    def blocks(self, wanted: Callable[[Tile], bool] = bool) -> Iterator[tuple[Tile, bytes]]:
        """The checked payload of each wanted block. The others are not read."""
        return _blocks(self._file, self._first_block, self.size, self.header, wanted)

    def _read_start(self) -> tuple[bytes, int]:
        """The header's bytes and version. Every version will keep the layout around them."""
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
            is_known = 1 <= version <= FORMAT_VERSION
            claim = "" if is_known else f", and it claims format version {version}"
            raise DamagedError(f"the checksum of its header does not match{claim}")
        if self.size > total:
            raise DamagedError(f"{self.size - total} bytes follow its end")
        return fields, version


def container_bytes(header: Header) -> int:
    """The size of a file with this header, less its blocks' payloads."""
    return len(_start(header, 0)) + header.block_count * 2 * _WORD


def _start(header: Header, block_bytes: int) -> bytes:
    """All that comes before the blocks."""
    fields = header.to_bytes()
    if len(fields) >> 8 * _HEADER_SIZE_BYTES:
        raise InputError("its names and preamble are past the limit of 16 MB")
    Header.parse(fields, FORMAT_VERSION)  # never write what could not be read
    attachment = header.attachment and _framed(zlib.compress(header.attachment), _ATTACHMENT_SEED)
    total = _PREFIX + len(fields) + _WORD + len(attachment) + block_bytes
    sizes = _bytes(total, _FILE_SIZE_BYTES) + _bytes(len(fields), _HEADER_SIZE_BYTES)
    start = MAGIC + bytes([FORMAT_VERSION]) + sizes + fields
    return start + _checksum(start) + attachment


def _framed(payload: bytes, seed: int) -> bytes:
    size = _bytes(len(payload), _WORD)
    return size + payload + _checksum(size, payload, seed=seed)


def _read_framed(file: IO[bytes], end: int, seed: int, name: str, skips: bool = False) -> bytes:
    """Undo `_framed`, or only move past it."""
    size = file.read(_WORD)
    if file.tell() + _number(size) + _WORD > end:
        raise DamagedError(f"{name} runs past the end")
    if skips:
        file.seek(_number(size) + _WORD, io.SEEK_CUR)
        return b""
    payload = file.read(_number(size))
    if file.read(_WORD) != _checksum(size, payload, seed=seed):
        raise DamagedError(f"the checksum of {name} does not match")
    return payload


def _blocks(
    file: IO[bytes], start: int, end: int, header: Header, wanted: Callable[[Tile], bool]
) -> Iterator[tuple[Tile, bytes]]:
    file.seek(start)
    for index, tile in enumerate(header.tiles()):
        payload = _read_framed(file, end, index, f"block {index}", skips=not wanted(tile))
        if wanted(tile):
            yield tile, payload
    if file.tell() != end:
        raise DamagedError("its blocks do not fill it")


def _bytes(number: int, size: int) -> bytes:
    return number.to_bytes(size, "little")


def _number(content: bytes) -> int:
    return int.from_bytes(content, "little")


def _checksum(*parts: bytes, seed: int = 0) -> bytes:
    for part in parts:
        seed = zlib.crc32(part, seed)
    return _bytes(seed, _WORD)
