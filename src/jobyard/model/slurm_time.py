"""Read a time limit as Slurm writes it."""

from __future__ import annotations

import re

from jobyard.model.errors import JobyardError
from jobyard.model.units import parse_duration


def parse_slurm_time(text: str) -> float | None:
    """Give the seconds, or None for no limit."""
    if text.lower() in ("infinite", "unlimited", "-1"):
        return None
    if not (match := re.fullmatch(r"(?:([0-9]{1,5})-)?([0-9]{1,9}(?::[0-9]{1,9}){0,2})", text)):
        remedy = "Write minutes, MM:SS, HH:MM:SS, or D-HH:MM:SS."
        raise JobyardError(f"'{text}' is not a time limit", remedy)
    fields = [int(field) for field in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(fields) == 3 else (60, 1)
    seconds = int(match[1] or 0) * 86400 + sum(map(int.__mul__, fields, units))
    return parse_duration(seconds) or None
