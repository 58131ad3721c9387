"""Get a job's files to its node and back through the site's `storage`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

import msgspec

from jobyard.backends.base import Unavailable
from jobyard.backends.transport import NoAnswer
from jobyard.model import layout
from jobyard.model.files import FileState
from jobyard.model.layout import Spool
from jobyard.model.messages import Receipt
from jobyard.model.outcome import Cause
from jobyard.sites.staging import ReturnedFiles, SiteStaging, SubmittedFiles, write_if_changed
from jobyard.system.claim import VOID
from jobyard.system.files import remove_quietly
from jobyard.system.former_digests import is_former
from jobyard.system.mailbox import frame, intact_body
from jobyard.system.urls import StorageError
from jobyard.transfer import source
from jobyard.transfer import storage_messages as messages
from jobyard.transfer.manifest import IMMUTABLE, Manifest
from jobyard.transfer.storage import FILES, Storage, is_folder, path_and_digest
from jobyard.transfer.storage_messages import Delivery, MemberTask, SubmissionTask
from jobyard.transfer.urls import ObjectLost


class StorageStaging(SiteStaging):
    """Moves files through an object store. On the node, `jobyard.storage` does its part."""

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
            path, digest = path_and_digest(key)
            self._keys.setdefault(path, {})[digest] = key

    def deliver(self, files: SubmittedFiles) -> None:
        token = os.path.basename(files.folder)
        try:
            urls = self._urls(files.inputs, f"{messages.ALLOCATIONS}/{token}")
            members = [
                MemberTask(
                    _text(one.spool.inbox),
                    {path: urls[path] for path in one.inputs},
                    one.outputs,
                    _extras(one),
                )
                for one in files.members
            ]
            script, shell_worker = files.script, _text(Spool(token).shell_worker)
            task = SubmissionTask(script, shell_worker, self._source_url(), members)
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

    def fetch(self, awaited: Sequence[ReturnedFiles], ended: Collection[str] = ()) -> set[str]:
        present = set(self._storage.keys(messages.ALLOCATIONS))
        for files in awaited:
            name, spool = files.allocation, files.manifest.spool
            if name in self._delivered or not os.path.isdir(spool.folder):
                continue
            result, journal = (messages.member_key(name, kind) for kind in ("result", "journal"))
            if result in present:
                with contextlib.suppress(msgspec.DecodeError):  # it is still being written
                    self._receive(
                        files, messages.decode(self._storage.read(result) or b"", Delivery)
                    )
            elif journal in present and name not in self._started:
                if (text := self._storage.read(journal)) and not os.path.exists(spool.journal):
                    write_if_changed(spool.journal, text)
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
        """Store the inputs that are missing. One with no digest is for this submission alone."""
        keys = {path: self._keys.get(path, {}).get(digest) for path, digest in inputs.items()}
        missing = {path: FILES if inputs[path] else own_folder for path in inputs if not keys[path]}
        states = self._storage.put(missing)
        keys |= {state.path: self._storage.key_of(state.url) for state in states}
        self._promised.update(filter(None, keys.values()))
        self._note((state for state in states if inputs[state.path]), self._promised)
        for state in states:  # so that it is found next time, by what is asked for
            if (asked := inputs[state.path]) == IMMUTABLE or is_former(asked):
                self._keys[state.path][asked] = self._storage.key_of(state.url)
        return {path: f"{self.storage}/{key}" for path, key in keys.items()}

    def _source_url(self) -> str:
        if self._source is None:
            exists = source.gather(self._patterns)
            self._source = self._storage.put({layout.SOURCE: "source"})[0].url if exists else ""
            remove_quietly(layout.SOURCE)
        return self._source

    def _note(self, states: Iterable[FileState], spared: Collection[str] = ()) -> None:
        """Record newly stored files, and delete their earlier versions, but for the `spared`."""
        old = set()
        for state in states:
            key, versions = self._storage.key_of(state.url), self._keys.get(state.path, {})
            self._keys[state.path] = {d: k for d, k in versions.items() if k in spared}
            self._keys[state.path][state.digest] = key
            old |= set(versions.values()) - set(self._keys[state.path].values())
        self._storage.remove(old)

    def _receive(self, awaited: ReturnedFiles, delivery: Delivery) -> None:
        """Fetch an allocation's results, and then write its journal, which vouches for them."""
        spool, outputs = awaited.manifest.spool, awaited.manifest.outputs
        allowed = {*outputs, *_extras(awaited.manifest)}
        files = {state.path: state for state in delivery.files if state.path in allowed}
        journal = [line + b"\n" for line in delivery.journal.encode().split(b"\n")[:-1]]
        receipts = _receipts(journal)
        succeeded = {one.outcome.cause for one in receipts.values()} == {Cause.SUCCESS} and all(
            path in files and awaited.stays.get(path) in (None, is_folder(files[path].url))
            for path in outputs
        )
        self._note(files[path] for path in outputs if path in files)
        staying = tuple(files.pop(path) for path in awaited.stays) if succeeded else ()
        try:
            self._storage.get({path: state.url for path, state in files.items()}, self.gate)
        except ObjectLost as error:
            delivery.problem, succeeded = str(error), False
        for number, receipt in receipts.items():
            if delivery.problem and not succeeded and receipt.outcome.cause is Cause.SUCCESS:
                receipt.outcome.cause = Cause.MISSING_OUTPUT
                receipt.outcome.detail = delivery.problem
            journal[number] = frame(msgspec.structs.replace(receipt, outputs=staying or None))
        if delivery.printed:
            write_if_changed(spool.out, delivery.printed.encode())
        if journal:
            write_if_changed(spool.journal, b"".join(journal))
        self._started.add(awaited.allocation)
        self._delivered.add(awaited.allocation)


def _extras(manifest: Manifest) -> tuple[str, ...]:
    """List what comes back besides outputs. The slot has the log of a job with no receipt."""
    return *manifest.extras, manifest.spool.log, manifest.spool.slot(0)


def _receipts(journal: list[bytes]) -> dict[int, Receipt]:
    """The intact receipts in a journal, by their line."""
    return {
        number: msgspec.json.decode(body, type=Receipt)
        for number, line in enumerate(journal)
        if (body := intact_body(line[:-1])).startswith(b'{"type":"receipt"')
    }


def _text(path: str) -> str:
    return Path(path).read_bytes().decode()
