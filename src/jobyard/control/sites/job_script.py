"""The POSIX sh that runs in an allocation: start a worker or a pilot, or else the stand-in."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from shlex import join, quote
from typing import Final

import jobyard
from jobyard.control.sites.site_settings import PerRule
from jobyard.control.sites.staging import Parcel
from jobyard.model import layout
from jobyard.model.layout import Spool

NO_PYTHON: Final = "none"
_PACKAGE: Final = os.path.dirname(jobyard.__file__)

_BEFORE_PREAMBLE: Final = """jobyard_folder=$PWD
trap 'echo "the preamble exited with status $?" >&2' EXIT
set -e"""
_AFTER_PREAMBLE: Final = """cd "$jobyard_folder"
trap - EXIT
set +e"""

_CARRY: Final = r"""
start &
worker=$!
trap 'kill "$worker" 2>/dev/null' TERM
while wait "$worker"; kill -0 "$worker" 2>/dev/null; do :; done
for path do
    shift
    [ ! -e "$path" ] || set -- "$@" "./$path"
done
[ ! -e "$stem.journal" ] || tar -chf "$JOBYARD_INDEX.result" "$@"
"""


def main_script(token: str, settings: PerRule, parcels: Mapping[int, Parcel]) -> str:
    """`parcels` are those that the back end carries."""
    lines = [f"stem={layout.ALLOCATIONS}/{token}/$JOBYARD_INDEX", "start() {"]
    worker = f'-P -m jobyard.worker "{token}/$JOBYARD_INDEX"'
    for test, python in _pythons(settings):
        lines.append(f"    if {test}; then exec {python} {worker}; fi")
    lines += f"    stem=$stem exec sh {Spool(token).stand_in}", "}"
    if parcels:
        lines.append("case $JOBYARD_INDEX in")
        lines += (f"{index}) set -- {join(one.paths())} ;;" for index, one in parcels.items())
        lines += "*) exit 0 ;;", "esac", _CARRY
    else:
        lines.append("start")
    return _with_preamble(lines, settings, token)


def storage_script(token: str, settings: PerRule, url: str) -> str:
    """Needs no file of ours. It fetches the main script, and runs it in a folder of its own."""
    settings = PerRule(python="" if settings.python == NO_PYTHON else settings.python)
    stager = f'-P -m jobyard.storage {quote(url)} "{token}/$JOBYARD_INDEX"'
    lines = [f"if {test}; then exec {python} {stager}; fi" for test, python in _pythons(settings)]
    needed = f"jobyard[s3]=={jobyard.__version__}"
    return "\n".join([*lines, f"echo 'storage needs {needed}, and no Python here has it'; exit 1"])


def pilot_script(settings: PerRule, arguments: str, token: str, *, sandboxed: bool) -> str:
    # A back end that carries files expects a result, though a pilot's go through its channel.
    lines = [': >"$JOBYARD_INDEX.result"'] if sandboxed else []
    for test, python in _pythons(settings):
        lines.append(f"if {test}; then exec {python} -P -m jobyard.pilot {arguments}; fi")
    lines.append('echo "a pilot needs Jobyard, and no Python on $(uname -n) has it"; exit 1')
    script = _with_preamble(lines, settings, token)
    return f"mkdir -p {layout.ALLOCATIONS}/{token}\n{script}" if sandboxed else script


def _with_preamble(lines: list[str], settings: PerRule, token: str) -> str:
    if not settings.preamble:
        return "\n".join(lines)
    # `module` and `source` need bash. The script goes through a file, as it may be long.
    body = "\n".join([_BEFORE_PREAMBLE, *settings.preamble, _AFTER_PREAMBLE, *lines])
    return (
        f"script={layout.ALLOCATIONS}/{token}/$JOBYARD_INDEX.start\n"
        f'printf "%s\\n" {quote(body)} >"$script" || exit 1\n'
        'if command -v bash >/dev/null; then exec bash --norc "$script"; fi\n'
        'exec sh "$script"'
    )


def _pythons(settings: PerRule) -> list[tuple[str, str]]:
    """Pythons that may have this Jobyard: the test for each, and its command."""
    if settings.python == NO_PYTHON:
        return []
    named = quote(settings.python or "python3")
    same = f"import jobyard, sys; sys.exit(jobyard.__version__ != {jobyard.__version__!r})"
    by_name = f"{named} -P -c {quote(same)} 2>/dev/null", named
    if settings.python:
        return [by_name]
    ours = quote(sys.executable)
    command = f"{ours} -E"  # the preamble's PYTHONPATH is meant for the job's programs
    if path := os.environ.get("PYTHONPATH"):
        command = f"env PYTHONPATH={quote(path)} {ours}"
    return [(f"[ -x {ours} ] && [ -r {quote(_PACKAGE)}/worker/loop.py ]", command), by_name]
