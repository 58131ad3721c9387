"""Make users' text safe to put where its shape matters."""

from __future__ import annotations

import re

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]+")


def one_line(text: str, most: int) -> str:
    """Cut text to `most` characters that encode as UTF-8, with no line break or control code."""
    line = _UNPRINTABLE.sub(" ", _COLOUR.sub("", text)).rstrip()
    return line if len(line) <= most else line[: most - 1] + "…"
