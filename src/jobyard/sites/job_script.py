"""Write the POSIX sh that starts a worker, a pilot or the shell worker in an allocation."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from shlex import join, quote
from typing import Final

import msgspec

from jobyard.model import layout
from jobyard.model.layout import Spool
from jobyard.model.messages import PilotSettings
from jobyard.model.version import VERSION
from jobyard.sites.settings import PerRule
from jobyard.transfer.archive import PACK, as_arguments
from jobyard.transfer.manifest import Manifest

NO_PYTHON: Final = "none"
_PACKAGE: Final = os.path.dirname(os.path.dirname(__file__))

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
[ -e "$stem.journal" ] || exit 0
pack "$@" >"$JOBYARD_INDEX.result" || # no part of a folder may pass for all of it
    pack "./$stem".*log "./$stem.journal" >"$JOBYARD_INDEX.result"
"""


def main_script(token: str, settings: PerRule, carried: Mapping[int, Manifest]) -> str:
    """Write a submission's script. The members in `carried` pack their results in one file."""
    lines = [f"stem={layout.ALLOCATIONS}/{token}/$JOBYARD_INDEX", "start() {"]
    worker = f'-P -m jobyard.worker "{token}/$JOBYARD_INDEX"'
    for test, python in _pythons(settings):
        lines.append(f"    if {test}; then exec {python} {worker}; fi")
    lines += f"    stem=$stem exec sh {Spool(token).shell_worker}", "}"
    if carried:
        lines.append("case $JOBYARD_INDEX in")
        for index, manifest in carried.items():
            lines.append(f"{index}) set -- {join(as_arguments(manifest.results_and_journal))} ;;")
        lines += "*) exit 0 ;;", "esac", PACK, _CARRY
    else:
        lines.append("start")
    return _with_preamble(lines, settings, token)


def storage_script(token: str, settings: PerRule, url: str) -> str:
    """Write the script for a site with `storage`, whose nodes have no file of ours.

    It fetches the main script, and runs it in a folder of its own.
    """
    settings = PerRule(python="" if settings.python == NO_PYTHON else settings.python)
    stager = f'-P -m jobyard.storage {quote(url)} "{token}/$JOBYARD_INDEX"'
    lines = [f"if {test}; then exec {python} {stager}; fi" for test, python in _pythons(settings)]
    needed = f"jobyard[s3]=={VERSION}"
    return "\n".join([*lines, f"echo 'storage needs {needed}, and no Python here has it'; exit 1"])


def pilot_script(settings: PerRule, token: str, own: PilotSettings) -> str:
    """Write the script of a submission of pilots."""
    arguments = f'"{token}/$JOBYARD_INDEX" {quote(msgspec.json.encode(own).decode())}'
    # A back end that carries files expects a result, though a pilot's go through its channel.
    lines = [': >"$JOBYARD_INDEX.result"'] if own.sandboxed else []
    for test, python in _pythons(settings):
        lines.append(f"if {test}; then exec {python} -P -m jobyard.pilot {arguments}; fi")
    lines.append('echo "a pilot needs Jobyard, and no Python on $(uname -n) has it"; exit 1')
    script = _with_preamble(lines, settings, token)
    return f"mkdir -p {layout.ALLOCATIONS}/{token}\n{script}" if own.sandboxed else script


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
    same = f"import jobyard, sys; sys.exit(jobyard.__version__ != {VERSION!r})"
    by_name = f"{named} -P -c {quote(same)} 2>/dev/null", named
    if settings.python:
        return [by_name]
    ours = quote(sys.executable)
    command = f"{ours} -E"  # the preamble's PYTHONPATH is meant for the job's programs
    if path := os.environ.get("PYTHONPATH"):
        command = f"env PYTHONPATH={quote(path)} {ours}"
    return [(f"[ -x {ours} ] && [ -r {quote(_PACKAGE)}/worker/loop.py ]", command), by_name]
