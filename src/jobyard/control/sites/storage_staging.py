"""Get a job's files to its node and back through the site's `storage`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

import msgspec

from jobyard.backends.base import Unavailable
from jobyard.backends.transport import NoAnswer
from jobyard.control.sites.staging import Parcel, Shipment, Staging, mirror
from jobyard.model import layout
from jobyard.model.files import FileState
from jobyard.model.layout import Spool
from jobyard.model.messages import Receipt
from jobyard.model.outcome import Cause
from jobyard.storage import messages, objects, source
from jobyard.storage.messages import Delivery, Member, Task
from jobyard.storage.objects import FILES, Storage
from jobyard.worker.claim import VOID
from jobyard.worker.mailbox import cksum, frame
from jobyard.worker.outputs import remove_quietly
from jobyard.worker.store_faults import Lost, StorageError


class StorageStaging(Staging):
    is_remote = True

    def __init__(self, url: str, patterns: Sequence[str] | None) -> None:
        super().__init__()
        try:
            self._storage = Storage(url)
            self._storage.check()
            listed = self._storage.keys(FILES)
        except StorageError as error:
            raise (error.for_user() if error.remedy else Unavailable(str(error))) from None
        self.storage = self._storage.url
        self._patterns = patterns
        self._source: str | None = None
        self._keys: dict[str, dict[str, str]] = {}  # of the stored files, by path and digest
        self._promised: set[str] = set()  # keys of sources, which queued jobs may yet fetch
        self._started: set[str] = set()
        self._delivered: set[str] = set()
        for key in listed:
            path, digest = objects.path_and_digest(key)
            self._keys.setdefault(path, {})[digest] = key

    def deliver(self, shipment: Shipment) -> None:
        token = os.path.basename(shipment.folder)
        try:
            urls = self._urls(shipment.inputs, f"{messages.ALLOCATIONS}/{token}")
            members = []
            for parcel, needs in shipment.members:
                spool = Spool(parcel.allocation)
                extras = *parcel.extras, spool.log, spool.slot(0)
                inputs = {path: urls[path] for path in needs}
                members.append(Member(_text(spool.inbox), inputs, parcel.outputs, extras))
            task = Task(shipment.script, _text(Spool(token).stand_in), self._source_url(), members)
            self._storage.write(messages.task_key(token), msgspec.json.encode(task))
        except StorageError as error:
            raise (error if error.remedy else NoAnswer(str(error))) from None

    def fence(self, allocations: Collection[str]) -> set[str]:
        return {
            name
            for name in allocations
            if name not in self._started
            and self._storage.claim(messages.member_key(name, "claim"), VOID.encode())
        }

    def fetch(self, parcels: Sequence[Parcel], ended: Collection[str] = ()) -> set[str]:
        present = set(self._storage.keys(messages.ALLOCATIONS))
        for parcel in parcels:
            name, spool = parcel.allocation, Spool(parcel.allocation)
            if name in self._delivered or not os.path.isdir(spool.folder):
                continue
            result, journal = (messages.member_key(name, kind) for kind in ("result", "journal"))
            if result in present:
                with contextlib.suppress(msgspec.DecodeError):  # it is still being written
                    self._receive(
                        parcel, messages.decode(self._storage.read(result) or b"", Delivery)
                    )
            elif journal in present and name not in self._started:
                if (text := self._storage.read(journal)) and not os.path.exists(spool.journal):
                    mirror(spool.journal, text)
                self._started.add(name)
        return set()

    def remove(self, paths: Sequence[str]) -> None:
        tokens = {os.path.basename(p) for p in paths if os.path.dirname(p) == layout.ALLOCATIONS}
        keys = [key for path in paths for key in self._keys.pop(path, {}).values()]
        if tokens:
            # First, because a latecomer whose claim has gone leaves only if its task has too.
            self._storage.remove(list(map(messages.task_key, tokens)))
            listed = self._storage.keys(messages.ALLOCATIONS)
            keys += (key for key in listed if key.split("/")[1] in tokens)
            for names in self._started, self._delivered:
                names -= {name for name in names if Spool(name).token in tokens}
        self._storage.remove(keys)

    def _urls(self, inputs: Mapping[str, str], own_folder: str) -> dict[str, str]:
        """Store those that are missing. One with no digest is for this submission alone."""
        keys = {path: self._keys.get(path, {}).get(digest) for path, digest in inputs.items()}
        missing = {path: FILES if inputs[path] else own_folder for path in inputs if not keys[path]}
        states = self._storage.put(missing)
        keys |= {state.path: self._storage.key_of(state.url) for state in states}
        self._promised.update(filter(None, keys.values()))
        self._note((state for state in states if inputs[state.path]), self._promised)
        for state in states:  # so that "fixed", which stands for a digest, is found next time
            if inputs[state.path] == "fixed":
                self._keys[state.path]["fixed"] = self._storage.key_of(state.url)
        return {path: f"{self.storage}/{key}" for path, key in keys.items()}

    def _source_url(self) -> str:
        if self._source is None:
            exists = source.gather(self._patterns)
            self._source = self._storage.put({layout.SOURCE: "source"})[0].url if exists else ""
            remove_quietly(layout.SOURCE)
        return self._source

    def _note(self, states: Iterable[FileState], spared: Collection[str] = ()) -> None:
        """Each takes the place of its path's earlier versions."""
        old = set()
        for state in states:
            key, versions = self._storage.key_of(state.url), self._keys.get(state.path, {})
            self._keys[state.path] = {d: k for d, k in versions.items() if k in spared}
            self._keys[state.path][state.digest] = key
            old |= set(versions.values()) - set(self._keys[state.path].values())
        self._storage.remove(old)

    def _receive(self, parcel: Parcel, delivery: Delivery) -> None:
        """The journal is last, so a receipt is seen only after the outputs that it vouches for."""
        spool = Spool(parcel.allocation)
        allowed = {*parcel.paths()[:-1], spool.slot(0)}
        files = {state.path: state for state in delivery.files if state.path in allowed}
        journal = [line + b"\n" for line in delivery.journal.encode().split(b"\n")[:-1]]
        receipts = _receipts(journal)
        succeeded = {one.outcome.cause for one in receipts.values()} == {Cause.SUCCESS} and all(
            path in files and parcel.stays.get(path) in (None, objects.is_folder(files[path].url))
            for path in parcel.outputs
        )
        self._note(files[path] for path in parcel.outputs if path in files)
        staying = tuple(files.pop(path) for path in parcel.stays) if succeeded else ()
        try:
            self._storage.get({path: state.url for path, state in files.items()})
        except Lost as error:
            delivery.problem, succeeded = str(error), False
        for number, receipt in receipts.items():
            if delivery.problem and not succeeded and receipt.outcome.cause is Cause.SUCCESS:
                receipt.outcome.cause = Cause.MISSING_OUTPUT
                receipt.outcome.detail = delivery.problem
            journal[number] = frame(msgspec.structs.replace(receipt, outputs=staying or None))
        if delivery.printed:
            mirror(spool.out, delivery.printed.encode())
        if journal:
            mirror(spool.journal, b"".join(journal))
        self._started.add(parcel.allocation)
        self._delivered.add(parcel.allocation)


def _receipts(journal: list[bytes]) -> dict[int, Receipt]:
    """The intact ones, by their line."""
    parts = (line[:-1].partition(b" ") for line in journal)
    return {
        number: msgspec.json.decode(body, type=Receipt)
        for number, (checksum, _, body) in enumerate(parts)
        if body.startswith(b'{"type":"receipt"') and checksum == b"%d" % cksum(body)
    }


def _text(path: str) -> str:
    return Path(path).read_bytes().decode()
