"""Tell apart files of one name in different folders, whose jobs have the same ids."""

from __future__ import annotations

import os


def folder_condition(path: str) -> dict[str, str]:
    """The condition that keeps a job from taking the result of such a file's job for its own."""
    folder = os.path.relpath(real := os.path.realpath(os.path.dirname(path)))
    is_outside = folder.split("/")[0] == ".."
    return {} if folder == "." else {"its file's folder": real if is_outside else folder}
