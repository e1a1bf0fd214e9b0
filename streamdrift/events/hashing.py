"""Hashes ids and categories. References and state store the hashes, so the function must never change."""

import numpy as np
import pyarrow as pa
import xxhash

from streamdrift.arrays import HashArray
from streamdrift.events.conversion import find_digests, normalize_categories


def hash_strings(strings: pa.Array) -> HashArray:
    """Return the 64-bit XXH3 of each string's UTF-8. A null is hashed as the empty string.

    The result is never 0, which is reserved for "no id". A ``ValueDigest`` has the hash of its value.
    """
    hashes = _hash_bytes(strings)
    for index, digest in find_digests(strings).items():
        hashes[index] = digest.text_hash
    return hashes


def hash_category_keys(strings: pa.Array) -> HashArray:
    """Like ``hash_strings``, but ignoring letter case and repeated whitespace, as categories match."""
    hashes = _hash_bytes(normalize_categories(strings))
    for index, digest in find_digests(strings).items():
        hashes[index] = digest.category_hash
    return hashes


def _hash_bytes(strings: pa.Array) -> HashArray:
    non_null_strings = strings.fill_null("") if strings.null_count else strings
    byte_strings = non_null_strings.view(pa.binary()).to_numpy(zero_copy_only=False)
    hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, byte_strings), np.uint64, len(byte_strings))
    return np.maximum(hashes, np.uint64(1))
