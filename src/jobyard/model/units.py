"""Sizes and durations, as people type and read them."""

from __future__ import annotations

import re

from jobyard.model.errors import JobyardError

MIB = 1 << 20
_LARGEST = 1 << 62
_LONGEST = 100 * 365 * 86400
_NUMBER = r"(\d{1,19}(?:\.\d{0,19})?|\.\d{1,19})"
_SIZE = re.compile(_NUMBER + r"\s*(?:([kmgtp])(i?b|i)?|b)?", re.ASCII)
_SPAN = re.compile(_NUMBER + r"\s*([a-z]+)\s*", re.ASCII)
_CLOCK = re.compile(r"(?:(\d{1,5})-)?(\d{1,6}):([0-5]?\d):([0-5]?\d)", re.ASCII)
_SECONDS = {
    name: seconds
    for seconds, names in {
        0.001: "ms",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
        604800: "w week weeks",
    }.items()
    for name in names.split()
}


def parse_size(value: object) -> int:
    """Read a size as bytes.

    K, M, G and KiB, MiB, GiB are powers of 1024; KB, MB, GB are powers of 1000.
    """
    size: float = -1
    if isinstance(value, int | float) and not isinstance(value, bool):
        size = value
    elif isinstance(value, str) and (match := _SIZE.fullmatch(value.strip().lower())):
        number, prefix, kind = match.groups()
        scale = (1000 if kind == "b" else 1024) ** ("kmgtp".index(prefix) + 1 if prefix else 0)
        size = (float(number) if "." in number else int(number)) * scale
    if not 0 <= size < _LARGEST:
        raise JobyardError(f"{value!r} is not a size", "Write it like 500M, 1.5G or 2GB.")
    return round(size)


def parse_duration(value: object) -> float:
    """Read a duration as seconds, from a number of seconds, `1h30m`, `1:30:00` or `2-00:00:00`."""
    seconds: float = -1
    if isinstance(value, int | float) and not isinstance(value, bool):
        seconds = value
    elif isinstance(value, str):
        seconds = _seconds_in(value.strip().lower())
    elif hasattr(value, "total_seconds"):
        seconds = value.total_seconds()
    if not 0 <= seconds <= _LONGEST:
        raise JobyardError(
            f"{value!r} is not a duration", "Write it like 90s, 5m, 1h30m, 2d or 1:30:00."
        )
    return float(seconds)


def _seconds_in(text: str) -> float:
    if re.fullmatch(_NUMBER, text, re.ASCII):
        return float(text)
    if clock := _CLOCK.fullmatch(text):
        days, hours, minutes, seconds = (int(part or 0) for part in clock.groups())
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    total, position = 0.0, 0
    while (span := _SPAN.match(text, position)) and span[2] in _SECONDS:
        total += float(span[1]) * _SECONDS[span[2]]
        position = span.end()
    return total if text and position == len(text) else -1


def format_size(size: float) -> str:
    for unit in ("B", "K", "M", "G", "T"):
        if size < 1024:
            return f"{round(size, 1):g}{unit}"
        size /= 1024
    return f"{round(size, 1):g}P"


def format_size_at_least(size: int) -> str:
    """Format a size, rounded up so that `parse_size` never reads less."""
    power = min(5, max(0, size.bit_length() - 1) // 10)
    hundredths = -(-size * 100 // 1024**power)
    return f"{hundredths / 100:g}{'BKMGTP'[power]}"


def format_amount(name: str, amount: float) -> str:
    """Format an amount of the resource `name`."""
    return {"memory": format_size, "time": format_duration}.get(name, "{:.6g}".format)(amount)


def format_duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{round(seconds, 2 if seconds < 1 else 1):g}s"
    whole = round(seconds)
    for large, large_unit, small, small_unit in (86400, "d", 3600, "h"), (3600, "h", 60, "m"):
        if whole >= large:
            rest = whole % large // small
            return f"{whole // large}{large_unit}" + (f"{rest}{small_unit}" if rest else "")
    return f"{whole // 60}m" + (f"{whole % 60}s" if whole % 60 else "")
