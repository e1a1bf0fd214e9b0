"""The frame around every stored value: a magic number, the format version, a checksum and a zstd body."""

import struct
import threading

import xxhash
import zstandard

from streamdrift.errors import StateError

FORMAT_VERSION = 2

_MAGIC = b"SDRF"
_HEADER = struct.Struct(">4sHQ")  # magic, format version, XXH3 of the compressed body


class _ZstdContexts(threading.local):
    """A context costs as much to create as a partial aggregate does to compress, and is not thread-safe."""

    def __init__(self) -> None:
        self.default_compressor = zstandard.ZstdCompressor(1)
        self.fast_compressor = zstandard.ZstdCompressor(-20)  # a quarter of the time, for 1.5 times the bytes
        self.decompressor = zstandard.ZstdDecompressor()


_zstd = _ZstdContexts()


def has_magic_prefix(prefix: bytes) -> bool:
    """Return whether bytes that begin with ``prefix`` are a frame."""
    return prefix.startswith(_MAGIC)


def write_frame(body: bytes | memoryview, *, fast_compression: bool = False) -> bytes:
    """Return ``body`` compressed, behind a header with the current format version."""
    compressed = (_zstd.fast_compressor if fast_compression else _zstd.default_compressor).compress(body)
    return _HEADER.pack(_MAGIC, FORMAT_VERSION, xxhash.xxh3_64_intdigest(compressed)) + compressed


def read_frame(frame: bytes, description: str) -> tuple[int, bytes]:
    """Return the format version and the body. ``description`` names the frame in a ``StateError``."""
    if len(frame) < _HEADER.size or not has_magic_prefix(frame):
        raise StateError(f"{description} is damaged, or was not written by streamdrift")
    _, version, checksum = _HEADER.unpack_from(frame)
    if version > FORMAT_VERSION:
        raise StateError(
            f"{description} has format {version}, and this streamdrift reads up to {FORMAT_VERSION}; "
            "upgrade it"
        )
    compressed = memoryview(frame)[_HEADER.size :]
    if version < 1 or xxhash.xxh3_64_intdigest(compressed) != checksum:
        raise StateError(f"{description} is damaged: its checksum or format version is invalid")
    return version, _zstd.decompressor.decompress(compressed)
