"""Decides which category texts may be kept or quoted, and replaces the others with a stable stand-in.

Any code that keeps the text of a feature's value must pass it through ``redact_category``. Counting and
matching use hashes, so they are not affected.
"""

import ipaddress
import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache

import xxhash

from streamdrift.events.value_digest import ValueDigest

# A longer text is never kept. It is free text, which can contain anything.
MAX_CATEGORY_LENGTH = 200

_STAND_IN_PATTERN = re.compile(r"<(redacted|long text) [0-9a-f]{6}>")
_EMAIL = r"[\w.%+'-](@|%40)[\w-]+(\.[\w-]+)*\.[^\W\d_]{2,}"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
# The second lookbehind excludes a product's version, such as Chrome/120.0.0.0.
_IPV4 = rf"(?<![\w.])(?<![A-Za-z]/){_OCTET}(\.{_OCTET}){{3}}(?!\w|\.\d)"
_INTERNATIONAL_PHONE = r"(?<![\w+])\+[1-9]([ ()./-]{0,2}\d){8,14}(?!\d)"
_NORTH_AMERICAN_PHONE = r"(?<![\w.-])(1[ .-])?(\(\d{3}\) ?|\d{3}[ .-])\d{3}[ .-]\d{4}(?![\w-]|\.\d)"
# A trunk prefix, and 10 to 13 digits in groups. A date or a postcode has fewer.
_NATIONAL_PHONE = r"^(?=(\D*\d){10,13}$)\(?0[1-9]\d{0,3}\)?([ ./-]\d{2,8}){1,4}$"
_SOCIAL_SECURITY_NUMBER = r"(?<![\w-])\d{3}-\d\d-\d{4}(?![\w-])"
_GROUPED_CARD = r"(?<![\w-])([2-6]\d{3}([ -]\d{4}){3}|3\d{3}[ -]\d{6}[ -]\d{4,5})(?![\w-])"
_ADDRESS_PATTERN = re.compile(
    "|".join(
        (
            _EMAIL,
            _IPV4,
            _INTERNATIONAL_PHONE,
            _NORTH_AMERICAN_PHONE,
            _NATIONAL_PHONE,
            _SOCIAL_SECURITY_NUMBER,
            _GROUPED_CARD,
        )
    )
)
# Issuer prefixes and lengths. 13 digits are left out, because they are far more often an EAN.
_CARD_PATTERN = re.compile(r"(?<![\w.])((2[2-7]|35|[456]\d)\d{14}|3[47]\d{13}|3[068]\d{12})(?!\w)", re.ASCII)
_IPV6_PATTERN = re.compile(r"(?<![\w:])(?=[a-fA-F:]*\d)[0-9a-fA-F]{0,4}(:[0-9a-fA-F]{0,4}){2,7}(?![\w:])")
_TOKEN_PATTERN = re.compile(
    r"eyJ[\w-]{8,}\.[\w-]{4,}"  # a JSON Web Token
    r"|\b(sk|pk|rk|tok|gh[opsur]|github_pat|glpat|xox[abpsr]|hf)[_-](?=[\w-]*[A-Za-z0-9]{12})[\w-]{16,}"
    r"|\b(AKIA|ASIA)[A-Z0-9]{16}\b|\bAIza[\w-]{30,}"
    r"|(?i:\bbearer [\w.~+/-]{16,}|(token|api[_-]?key|secret|password)=[^\s&]{6,})"
    r"|(?=[a-z]*\d)(?=\d*[a-z])[a-z0-9]{32,}|(?=[A-Z]*\d)(?=\d*[A-Z])[A-Z0-9]{32,}"
)
_BASE64_RUN_PATTERN = re.compile(r"[A-Za-z0-9+/_-]{20,}")
_CLASS_CHANGE_PATTERN = re.compile(r"[a-z](?=[A-Z0-9])|[A-Z](?=[0-9])|[0-9](?=[A-Za-z])")
# Random base64 changes from lower case to upper case, or to or from a digit, at 42% of its characters.
_MIN_CLASS_CHANGE_FRACTION = 0.25
_CACHED_TEXT_COUNT = 4096
_MIN_ADDRESS_LENGTH = 7  # of an IPv4 address


def redact_category(text: str, is_sensitive: bool = False) -> str:
    """Return ``text`` if it may be quoted, or else a stand-in such as ``<redacted 3fa29c>``.

    ``is_sensitive`` is whether the field is in ``fields.sensitive``. A value and its ``ValueDigest`` have the
    same stand-in, which ignores letter case. A stand-in is returned unchanged.
    """
    if digest := ValueDigest.parse(text):
        return _format_stand_in(digest.category_hash, digest.length)
    if _STAND_IN_PATTERN.fullmatch(text) or not is_unquotable(text, is_sensitive):
        return text
    normalized = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return _format_stand_in(xxhash.xxh3_64_intdigest(normalized.encode(errors="replace")), len(text))


def is_unquotable(text: str, is_sensitive: bool) -> bool:
    """Return whether ``text`` is sensitive, longer than MAX_CATEGORY_LENGTH, or personal data."""
    return is_sensitive or len(text) > MAX_CATEGORY_LENGTH or contains_personal_data(text)


@lru_cache(_CACHED_TEXT_COUNT)
def contains_personal_data(text: str) -> bool:
    """Return whether ``text`` contains an e-mail or IP address, a phone or card number, or a token."""
    return bool(
        _ADDRESS_PATTERN.search(text)
        or _TOKEN_PATTERN.search(text)
        or any(_has_luhn_checksum(match[0]) for match in _CARD_PATTERN.finditer(text))
        or any(_is_ipv6_address(match[0]) for match in _IPV6_PATTERN.finditer(text))
        or any(map(_is_random_base64, _BASE64_RUN_PATTERN.findall(text)))
    )


def redact_key(key: str) -> str:
    """Return the key of a nested object, or its stand-in if it is an address or a number of a person."""
    is_candidate = "@" in key or ":" in key or (len(key) >= _MIN_ADDRESS_LENGTH and not key[0].isalpha())
    return redact_category(key) if is_candidate else key


def redact_field_name(name: str) -> str:
    """Return the dotted path ``name``, with a stand-in for what follows its first key if that is personal."""
    parent, separator, remainder = name.partition(".")
    return parent + separator + redact_key(remainder) if remainder and not name[:1].isdigit() else name


def is_sensitive_feature(name: str, sensitive_paths: Iterable[str]) -> bool:
    """Return whether the feature ``name`` is one of ``sensitive_paths``, or is nested in one."""
    return any(f"{name.casefold()}.".startswith(f"{path.casefold()}.") for path in sensitive_paths)


def _format_stand_in(category_hash: int, length: int) -> str:
    # 24 bits distinguish the categories of one feature, and are too few to identify a phone number.
    return f"<{'long text' if length > MAX_CATEGORY_LENGTH else 'redacted'} {category_hash >> 40:06x}>"


def _has_luhn_checksum(digits: str) -> bool:
    weighted = (int(digit) * (1 + index % 2) for index, digit in enumerate(reversed(digits)))
    return sum(value // 10 + value % 10 for value in weighted) % 10 == 0


def _is_ipv6_address(text: str) -> bool:
    try:
        ipaddress.IPv6Address(text)
    except ValueError:
        return False
    return True


def _is_random_base64(text: str) -> bool:
    has_both_cases = text != text.lower() and text != text.upper()
    change_count = len(_CLASS_CHANGE_PATTERN.findall(text))
    return has_both_cases and change_count >= _MIN_CLASS_CHANGE_FRACTION * len(text)
