"""Formats numbers and lists for the text of messages."""

import math
from collections.abc import Sequence


def round_significant(value: float, digits: int = 4) -> float:
    """Round to ``digits`` significant digits. A float's last digits can differ between machines."""
    return float(f"{value:.{digits}g}")


def format_number(value: float, digits: int = 3) -> str:
    """Format with about ``digits`` significant digits and thousands separators, such as ``52,300``.

    A value below 10,000 keeps all its integer digits. Only extreme magnitudes use scientific notation.
    """
    magnitude = abs(value)
    if value and not 1e-4 <= magnitude < 1e15:
        return f"{value:.{digits}g}"
    decimal_count = max(0, digits - 1 - math.floor(math.log10(magnitude))) if value else 0
    rounded = round_significant(value, max(digits, 4) if magnitude < 1e4 else digits)
    # Adding 0.0 turns a negative zero into zero.
    text = f"{rounded + 0.0:,.{decimal_count}f}"
    return text.rstrip("0").rstrip(".") if decimal_count else text


def format_distinct_pair(before: float, after: float) -> tuple[str, str]:
    """Format both numbers with enough digits to distinguish them."""
    difference = abs(before - after)
    digits = next((n for n in range(3, 12) if difference > 10.0 ** (1 - n) * 2 * abs(before)), 3)
    return format_number(before, digits), format_number(after, digits)


def format_percent(proportion: float) -> str:
    """Format a proportion as a percentage, with one more digit above 99%."""
    if 0 < proportion < 0.0001:
        return "under 0.01%"
    return format_number(100 * proportion, 3 if proportion > 0.99 else 2) + "%"


def format_value(value: str | float) -> str:
    """Format a feature's value: a category in quotes, or a number to six digits."""
    return f'"{value}"' if isinstance(value, str) else format_number(value, 6)


def format_list(names: Sequence[str], max_items: int = 3) -> str:
    """Return text such as ``a, b, c and 4 more``. A single name beyond ``max_items`` is listed too."""
    items = list(names)
    if len(names) > max_items + 1:
        items = [*names[:max_items], f"{len(names) - max_items} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))
