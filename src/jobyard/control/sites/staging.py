"""Get a job's files to its node and back. These calls block, so they run on the site's thread.

A journal reaches the state folder only after the outputs that it vouches for.
"""

from __future__ import annotations

import contextlib
import os
import shlex
import tarfile
import tempfile
import time
from collections.abc import Collection, Mapping, Sequence
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Final

import msgspec

from jobyard.backends import ssh_archive
from jobyard.model.files import STATE_FOLDER
from jobyard.model.layout import ALLOCATIONS, Spool
from jobyard.worker.claim import fence
from jobyard.worker.observe import observe
from jobyard.worker.outputs import remove_quietly, write_whole

if TYPE_CHECKING:
    from jobyard.backends.ssh_transport import SshTransport

_END_OF_ARCHIVE: Final = bytes(1024)
_SHOW: Final = """while read -r stem; do
    [ ! -e "$stem.result" ] || printf '\\n@result %s\\n' "$stem"
    [ -e "$stem.journal" ] || continue
    if [ ! -e "$stem.seen" ] || [ "$stem.claim" -nt "$stem.seen" ]; then
        touch -r "$stem.claim" "$stem.seen" && printf '\\n@heartbeat %s\\n' "$stem"
    fi
    printf '\\n@journal %s\\n' "$stem"; cat "$stem.journal"
done"""
_FENCE: Final = """while read -r stem; do
    if [ ! -d "${stem%/*}" ] || (set -C; echo void >"$stem.claim") 2>/dev/null ||
        [ "$(cat "$stem.claim")" = void ]; then echo "$stem"; fi
done"""


class Parcel(msgspec.Struct, frozen=True):
    """What comes back from one allocation."""

    allocation: str
    outputs: tuple[str, ...]
    extras: tuple[str, ...]  # that need not exist, such as a checkpoint folder
    carried: bool  # the back end brings it all as one archive
    stays: dict[str, bool] = {}  # outputs that may stay in `storage`, and whether each is a folder
    shared: bool = False  # by several jobs, whose outputs come together at the end

    def paths(self) -> list[str]:
        """The journal is last."""
        spool = Spool(self.allocation)
        return [*self.outputs, *self.extras, spool.log, spool.journal]


class Shipment(msgspec.Struct, frozen=True):
    """What goes out with one submission."""

    folder: str  # its spool
    script: str = ""
    members: Sequence[tuple[Parcel, Mapping[str, str]]] = ()  # each with its inputs' digests

    @property
    def inputs(self) -> dict[str, str]:
        return {path: digest for _, needs in self.members for path, digest in needs.items()}


class Staging:
    """For a site whose commands see this folder."""

    is_remote = False
    storage = ""  # the URL of this folder's prefix

    def __init__(self) -> None:
        self.folder = os.getcwd()
        self.patience = 0.0  # for outputs that are late

    def deliver(self, shipment: Shipment) -> None:
        """Put a submission's files in place."""

    def fence(self, allocations: Collection[str]) -> set[str]:
        """Keep workers from starting. Returns those in which none has, and so none ever will."""
        return set(filter(fence, allocations))

    def fetch(self, parcels: Sequence[Parcel], ended: Collection[str] = ()) -> set[str]:
        """Bring home what is ready. Returns the allocations whose outputs are still awaited."""
        for parcel in parcels:
            if parcel.carried:
                _unpack(parcel)
        return set()

    def remove(self, paths: Sequence[str]) -> None:
        """Delete the site's own copies."""


class RemoteStaging(Staging):
    """For a login node that shares files with its cluster, but not with us."""

    is_remote = True

    def __init__(self, transport: SshTransport, folder: str) -> None:
        super().__init__()
        self.folder = folder
        self._transport = transport
        self._late_since: dict[str, float] = {}
        self._fetched: set[str] = set()
        name = sha256(f"{transport.host}:{folder}".encode()).hexdigest()[:12]
        self._manifest = f"{STATE_FOLDER}/copied-{name}.json"
        self._there: dict[str, str] = {}  # the digest of each file that the site has
        with contextlib.suppress(OSError, ValueError), open(self._manifest, "rb") as file:
            self._there = msgspec.json.decode(file.read(), type=dict[str, str])

    def deliver(self, shipment: Shipment) -> None:
        inputs = shipment.inputs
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
        self._transport.push(".", self.folder, [*missing, shipment.folder])
        self._note(missing)

    def fence(self, allocations: Collection[str]) -> set[str]:
        stems = {Spool(name).stem: name for name in allocations}
        listing = "".join(f"{stem}\n" for stem in stems)
        return {stems[stem] for stem in self._run(_FENCE, listing).split()} if stems else set()

    def fetch(self, parcels: Sequence[Parcel], ended: Collection[str] = ()) -> set[str]:
        waiting = {Spool(parcel.allocation).stem: parcel for parcel in parcels}
        listing = self._run(_SHOW, "".join(f"{stem}\n" for stem in waiting))
        journals: dict[str, str] = {}
        wanted = [f"{Spool(name).stem}.{kind}" for name in ended for kind in ("out", "slot0")]
        arriving: list[Parcel] = []
        for section in listing.split("\n@")[1:]:
            heading, _, text = section.partition("\n")
            kind, stem = heading.split(" ")
            if kind == "result":
                wanted.append(f"{stem}.result")
                continue
            if kind == "heartbeat":
                with contextlib.suppress(FileNotFoundError):  # it has been settled meanwhile
                    Path(f"{stem}.claim").touch()
                continue
            journals[stem] = text[: text.rfind("\n") + 1]
            parcel = waiting[stem]
            if parcel.shared and '"type":"left"' not in text and parcel.allocation not in ended:
                journals[stem] = text[: text.partition('"type":"receipt"')[0].rfind("\n") + 1]
            if '"type":"receipt"' in journals[stem] and stem not in self._fetched:
                arriving.append(waiting[stem])
                wanted += waiting[stem].paths()[:-1]
        arrived = set(self._transport.pull(self.folder, ".", wanted)) if wanted else set()
        late = set()
        for parcel in arriving:
            stem = Spool(parcel.allocation).stem
            if self._is_late(parcel, journals[stem], arrived):
                del journals[stem]
                late.add(parcel.allocation)
            else:
                self._fetched.add(stem)
        self._note_outputs([path for parcel in arriving for path in parcel.outputs], arrived)
        for stem, text in journals.items():
            mirror(f"{stem}.journal", text.encode())
        return late | super().fetch(parcels)

    def remove(self, paths: Sequence[str]) -> None:
        # A spool goes at once, or a duplicate could find its orders and no claim.
        spools = [shlex.quote(path) for path in paths if os.path.dirname(path) == ALLOCATIONS]
        script = [f"mv {one} {one}.spent 2>/dev/null; rm -rf {one}.spent\n" for one in spools]
        script += (f"rm -rf -- {shlex.quote(path)}\n" for path in paths)
        self._run("sh", "".join(script))
        self._fetched = {stem for stem in self._fetched if os.path.dirname(stem) not in paths}

    def _is_late(self, parcel: Parcel, journal: str, arrived: set[str]) -> bool:
        if arrived.issuperset(parcel.outputs) or '"cause":"success"' not in journal:
            return False
        since = self._late_since.setdefault(parcel.allocation, time.monotonic())
        return time.monotonic() - since < self.patience

    def _note_outputs(self, outputs: list[str], arrived: set[str]) -> None:
        """What came from there need not go back."""
        states = (observe(path) for path in outputs if path in arrived)
        self._note({state.path: state.digest for state in states if state})

    def _note(self, digests: Mapping[str, str]) -> None:
        if digests:
            self._there.update(digests)
            mirror(self._manifest, msgspec.json.encode(self._there))

    def _run(self, script: str, stdin: str) -> str:
        argv = ["sh", "-c", f'cd "$1" || exit; {script}', "sh", self.folder]
        reply = self._transport.run(argv, stdin=stdin)
        if reply.status:
            raise OSError(f"on {self._transport.host}: {reply.stderr.strip()}")
        return reply.stdout


def _unpack(parcel: Parcel) -> None:
    """Does nothing while the archive is missing, or still arriving."""
    spool, paths = Spool(parcel.allocation), parcel.paths()
    result = f"{spool.stem}.result"
    if os.path.exists(spool.journal) or not os.path.exists(result):
        return
    with open(result, "rb") as archive:
        archive.seek(max(0, os.path.getsize(result) - len(_END_OF_ARCHIVE)))
        if archive.read() != _END_OF_ARCHIVE:
            return
        archive.seek(0)
        with tempfile.TemporaryDirectory(prefix="arriving-", dir=spool.folder) as folder:
            try:
                ssh_archive.unpack(archive, Path(folder), set(ssh_archive.outermost(paths)))
            except tarfile.TarError:
                return
            if not os.path.exists(Path(folder, spool.journal)):
                return
            for path in paths:
                if os.path.exists(whole := Path(folder, path)):
                    _move(whole, Path(path), Path(folder))
    remove_quietly(result)


def _move(whole: Path, final: Path, staging: Path) -> None:
    final.parent.mkdir(parents=True, exist_ok=True)
    if whole.stat().st_dev == final.parent.stat().st_dev:
        ssh_archive.move_into_place(whole, final, staging)
        return
    import shutil

    with tempfile.TemporaryDirectory(prefix=ssh_archive.STAGING, dir=final.parent) as beside:
        copy = Path(shutil.move(whole, Path(beside, "copy")))
        ssh_archive.move_into_place(copy, final, Path(beside))


def mirror(path: str, data: bytes) -> None:
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        if file.read() == data:
            return
    write_whole(path, data)
