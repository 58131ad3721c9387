"""Get a job's files to its node and back. These calls block, so they run on the site's thread.

A journal reaches the state folder only after the outputs that it vouches for.
"""

from __future__ import annotations

import contextlib
import os
import shlex
import time
from collections.abc import Collection, Mapping, Sequence
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Final

import msgspec

from jobyard.model.files import STATE_FOLDER
from jobyard.model.layout import ALLOCATIONS, Spool
from jobyard.system import fresh
from jobyard.system.claim import fence
from jobyard.system.files import Gate, no_gate, write_whole
from jobyard.system.mailbox import before_receipts, has_hole
from jobyard.system.observe import observe
from jobyard.transfer.archive import unpack_results
from jobyard.transfer.manifest import Manifest

if TYPE_CHECKING:
    from jobyard.backends.ssh_transport import SshTransport

# Both read allocations' stems. This prints each one's journal, and any other news, in sections.
_SHOW: Final = """while read -r stem; do
    [ ! -e "$stem.result" ] || printf '\\n@result %s\\n' "$stem"
    [ -e "$stem.journal" ] || continue
    if [ ! -e "$stem.seen" ] || [ "$stem.claim" -nt "$stem.seen" ]; then
        touch -r "$stem.claim" "$stem.seen" && printf '\\n@heartbeat %s\\n' "$stem"
    fi
    printf '\\n@journal %s\\n' "$stem"; cat "$stem.journal"
done"""
# This takes the claims that are free, and prints the stems that no worker has claimed.
_FENCE: Final = """while read -r stem; do
    if [ ! -d "${stem%/*}" ] || (set -C; echo void >"$stem.claim") 2>/dev/null ||
        [ "$(cat "$stem.claim")" = void ]; then echo "$stem"; fi
done"""


class ReturnedFiles(msgspec.Struct, frozen=True):
    """What is to come back from one allocation, and how."""

    allocation: str
    manifest: Manifest
    carried: bool  # the back end brings it all as one archive
    stays: dict[str, bool] = {}  # outputs that may stay in `storage`, and whether each is a folder


class SubmittedFiles(msgspec.Struct, frozen=True):
    """What goes out with one submission."""

    folder: str  # its spool
    script: str = ""
    members: Sequence[Manifest] = ()

    @property
    def inputs(self) -> dict[str, str]:
        return {path: digest for one in self.members for path, digest in one.inputs.items()}


class SiteStaging:
    """Moves files for a site whose commands see this folder. Other kinds of site subclass it."""

    is_remote = False
    storage = ""  # the URL of this folder's prefix

    def __init__(self) -> None:
        self.folder = os.getcwd()
        self.patience = 0.0  # for outputs that are late
        self.gate: Gate = no_gate  # for the names that results get here

    def deliver(self, files: SubmittedFiles) -> None:
        """Send a submission's files to where its nodes will find them."""

    def fence(self, allocations: Collection[str]) -> set[str]:
        """Keep workers from starting in these allocations. Returns those in which none had."""
        return set(filter(fence, allocations))

    def fetch(self, awaited: Sequence[ReturnedFiles], ended: Collection[str] = ()) -> set[str]:
        """Fetch the journals and results that are ready. Returns allocations with late outputs."""
        carried = [files.manifest for files in awaited if files.carried]
        fresh.refresh(*(manifest.spool.result for manifest in carried))
        for manifest in carried:
            unpack_results(manifest, self.gate)
        return set()

    def remove(self, paths: Sequence[str]) -> None:
        """Delete the site's own copies."""


class SshStaging(SiteStaging):
    """Moves files to and from a login node that shares files with its cluster, but not with us."""

    is_remote = True

    def __init__(self, transport: SshTransport, folder: str) -> None:
        super().__init__()
        self.folder = folder
        self._transport = transport
        transport.remove_drafts(".")
        self._late_since: dict[str, float] = {}
        self._fetched: set[str] = set()
        name = sha256(f"{transport.host}:{folder}".encode()).hexdigest()[:12]
        self._index = f"{STATE_FOLDER}/copied-{name}.json"
        self._there: dict[str, str] = {}  # the digest of each file that the site has
        with contextlib.suppress(OSError, ValueError), open(self._index, "rb") as file:
            self._there = msgspec.json.decode(file.read(), type=dict[str, str])

    def deliver(self, files: SubmittedFiles) -> None:
        inputs = files.inputs
        known = [
            path for path, digest in inputs.items() if digest and self._there.get(path) == digest
        ]
        # Scratch space gets purged, so what we sent may be gone.
        checks = "".join(f"[ -e {shlex.quote(p)} ] || echo {n}\n" for n, p in enumerate(known))
        present = (
            set(known) - {known[int(n)] for n in self._run("sh", checks).split()} if known else ()
        )
        missing = {path: digest for path, digest in inputs.items() if path not in present}
        self._note(dict.fromkeys(self._there.keys() & missing.keys(), ""))
        self._transport.push(".", self.folder, [*missing, files.folder])
        self._note(missing)

    def fence(self, allocations: Collection[str]) -> set[str]:
        stems = {Spool(name).stem: name for name in allocations}
        listing = "".join(f"{stem}\n" for stem in stems)
        return {stems[stem] for stem in self._run(_FENCE, listing).split()} if stems else set()

    def fetch(self, awaited: Sequence[ReturnedFiles], ended: Collection[str] = ()) -> set[str]:
        waiting = {files.manifest.spool.stem: files for files in awaited}
        listing = self._run(_SHOW, "".join(f"{stem}\n" for stem in waiting))
        journals: dict[str, str] = {}
        wanted = [path for one in map(Spool, ended) for path in (one.out, one.slot(0))]
        arriving: dict[str, ReturnedFiles] = {}
        for section in listing.split("\n@")[1:]:
            heading, _, text = section.partition("\n")
            kind, stem = heading.split(" ")
            manifest = waiting[stem].manifest
            if kind == "result":
                wanted.append(manifest.spool.result)
            elif kind == "heartbeat":
                with contextlib.suppress(FileNotFoundError):  # it has been settled meanwhile
                    Path(manifest.spool.claim).touch()
            else:
                has_ended = '"type":"left"' in text or waiting[stem].allocation in ended
                if len(manifest.orders) > 1 and not has_ended:  # their outputs come together
                    text = before_receipts(text)
                journals[stem] = _without_torn_line(text)
                if '"type":"receipt"' in _sound_lines(text) and stem not in self._fetched:
                    arriving[stem] = waiting[stem]
                    wanted += *manifest.outputs, *manifest.extras, manifest.spool.log
        arrived = set(self._transport.pull(self.folder, ".", wanted, self.gate) if wanted else ())
        made = (path for files in arriving.values() for path in files.manifest.outputs)
        states = filter(None, map(observe, arrived.intersection(made)))
        self._note({state.path: state.digest for state in states})  # these need not go back
        late = set()
        for stem, files in arriving.items():
            if self._is_late(files, _sound_lines(journals[stem]), arrived):
                del journals[stem]
                late.add(files.allocation)
            else:
                self._fetched.add(stem)
        for stem, text in journals.items():
            write_if_changed(f"{stem}.journal", text.encode())
        return late | super().fetch(awaited)

    def remove(self, paths: Sequence[str]) -> None:
        # A spool goes at once, or a duplicate could find its orders and no claim.
        spools = [shlex.quote(path) for path in paths if os.path.dirname(path) == ALLOCATIONS]
        script = [f"mv {one} {one}.spent 2>/dev/null; rm -rf {one}.spent\n" for one in spools]
        script += (f"rm -rf -- {shlex.quote(path)}\n" for path in paths)
        self._run("sh", "".join(script))
        self._fetched = {stem for stem in self._fetched if os.path.dirname(stem) not in paths}

    def _is_late(self, files: ReturnedFiles, journal: str, arrived: set[str]) -> bool:
        if arrived.issuperset(files.manifest.outputs) or '"cause":"success"' not in journal:
            return False
        since = self._late_since.setdefault(files.allocation, time.monotonic())
        return time.monotonic() - since < self.patience

    def _note(self, digests: Mapping[str, str]) -> None:
        if digests:
            self._there.update(digests)
            write_if_changed(self._index, msgspec.json.encode(self._there))

    def _run(self, script: str, stdin: str) -> str:
        argv = ["sh", "-c", f'cd "$1" || exit; {script}', "sh", self.folder]
        reply = self._transport.run(argv, stdin=stdin)
        if reply.status:
            raise OSError(f"on {self._transport.host}: {reply.stderr.strip()}")
        return reply.stdout


def _without_torn_line(journal: str) -> str:
    """Drop an unfinished last line, unless it has a hole, at which the reader here must wait."""
    last = journal.rpartition("\n")[2]
    return journal if has_hole(last.encode()) else journal.removesuffix(last)


def _sound_lines(journal: str) -> str:
    """Keep only the lines that are finished and have no hole."""
    return "\n".join(line for line in journal.split("\n")[:-1] if not has_hole(line.encode()))


def write_if_changed(path: str, data: bytes) -> None:
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        if file.read() == data:
            return
    write_whole(path, data)
