"""Signed integers as planes of bytes, in which a general compressor finds runs and repeats."""

import numpy as np

from nnvq_torch.entropy.bits import Cursor, Ints, byte_count


def write_integers(values: Ints) -> bytes:
    """The lowest byte of each, then the next, for as many planes as are not all zero."""
    zigzag = ((values << 1) ^ (values >> 63)).astype("<u8")  # 0, -1, 1, -2 become 0, 1, 2, 3
    # One plane at least, so that a small file cannot claim a huge output.
    planes = max(1, byte_count(int(zigzag.max(initial=0)).bit_length()))
    return bytes([planes]) + zigzag.view(np.uint8).reshape(-1, 8).T[:planes].tobytes()


def read_integers(cursor: Cursor, count: int) -> Ints:
    """The `count` values that `write_integers` wrote."""
    planes = cursor.number("number of planes", 1, 8)
    content = np.frombuffer(cursor.take(planes * count), np.uint8)
    grid = np.zeros((count, 8), np.uint8)
    grid[:, :planes] = content.reshape(planes, count).T
    zigzag = grid.view("<u8")[:, 0]
    return (zigzag >> 1).astype(np.int64) ^ -(zigzag & 1).astype(np.int64)


def write_steps(values: Ints) -> bytes:
    """One or more values: the first, and each other one less the one before, modulo 2⁶⁴."""
    return write_integers(values[:1]) + write_integers(np.diff(values))


def read_steps(cursor: Cursor, count: int) -> Ints:
    """The `count` values that `write_steps` wrote."""
    first = read_integers(cursor, min(1, count))
    return np.cumsum(np.concatenate([first, read_integers(cursor, max(0, count - 1))]))
