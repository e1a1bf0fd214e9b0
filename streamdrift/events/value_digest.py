"""``ValueDigest``: what type inference and binning need to know about a value, without its text.

A digest takes the value's position in a column, as a short string. The functions that hash or parse a
column's strings read it back, so a batch gives the same summaries with digests as with the values.
"""

import re
from dataclasses import dataclass

DIGEST_PREFIX = "<digest:"

_DIGEST_PATTERN = re.compile(
    DIGEST_PREFIX
    + r"([0-9a-f]{16}):([0-9a-f]{16}):(\d{1,9}):(\d{1,9}):(\d{1,9}):(\d{1,9}):(\d{1,9}):([01])"
    + r":(inf|-?\d+(?:\.\d+)?(?:e[+-]\d+)?)>"
)


@dataclass(frozen=True)
class ValueDigest:
    """The hashes and the character counts of a value's canonical string."""

    text_hash: int  # from ``hash_strings``
    category_hash: int  # from ``hash_category_keys``, which ignores letter case and repeated whitespace
    length: int  # in characters
    space_count: int
    letter_count: int  # ASCII only
    digit_count: int  # ASCII only
    non_ascii_count: int
    is_timestamp: bool
    number: float  # the value as a number, to 7 significant digits; +inf if it is not one

    @staticmethod
    def parse(text: str) -> ValueDigest | None:
        """Return the digest that ``to_text`` wrote, or None for any other text."""
        if not (match := _DIGEST_PATTERN.fullmatch(text)):
            return None
        length, spaces, letters, digits, non_ascii = map(int, match.group(3, 4, 5, 6, 7))
        hashes = int(match[1], 16), int(match[2], 16)
        return ValueDigest(
            *hashes, length, spaces, letters, digits, non_ascii, match[8] == "1", float(match[9])
        )

    def to_text(self) -> str:
        return (
            f"{DIGEST_PREFIX}{self.text_hash:016x}:{self.category_hash:016x}:{self.length}:{self.space_count}"
            f":{self.letter_count}:{self.digit_count}:{self.non_ascii_count}:{self.is_timestamp:d}"
            f":{self.number:.7g}>"
        )
