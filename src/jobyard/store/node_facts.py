"""The facts about each site's nodes, which all of a user's runs share.

A file appears whole under a new name and never changes, so any number of writers, on any
machines, need no lock.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Sequence
from typing import Final
from urllib.parse import quote, unquote

import msgspec

from jobyard.model.standing import DECISIONS, LIFETIME, Fact
from jobyard.store.documents import Document, read_document, write_document
from jobyard.store.state_folder import user_state_folder
from jobyard.system import fresh


class _FactFile(Document):
    facts: Sequence[Fact]


_PREFIX: Final = "site-"  # so that no site's name means anything to the file system


def _root() -> str:
    return user_state_folder("nodes")


def sites_with_facts() -> list[str]:
    names = fresh.listdir(_root())
    return sorted(unquote(name.removeprefix(_PREFIX)) for name in names if name.startswith(_PREFIX))


class NodeFacts:
    def __init__(self, site: str) -> None:
        self.folder = os.path.join(_root(), _PREFIX + quote(site, safe=""))
        self._files: dict[str, Sequence[Fact]] = {}

    @property
    def facts(self) -> list[Fact]:
        return [fact for _, stored in sorted(self._files.items()) for fact in stored]

    def refresh(self) -> bool:
        """Read new files, and say if anything changed. Raises `JobyardError` for a newer format."""
        try:
            names = {name for name in fresh.listdir(self.folder) if name.endswith(".json")}
        except OSError:
            names = set()
        changed = names != self._files.keys()
        self._files = {name: self._files.get(name) or self._read(name) for name in names}
        return changed

    def add(self, facts: Sequence[Fact]) -> None:
        """Store facts in a new file, and delete the files that have expired. Raises `OSError`."""
        name = f"{time.time_ns():020}-{os.urandom(4).hex()}.json"
        os.makedirs(self.folder, exist_ok=True)
        write_document(os.path.join(self.folder, name), _FactFile(facts))
        self._files[name] = tuple(facts)
        latest = {
            fact.node: fact
            for fact in sorted(self.facts, key=lambda fact: fact.time)
            if fact.finding in DECISIONS
        }
        oldest = time.time() - LIFETIME
        for name, stored in list(self._files.items()):
            if stored and all(one.time < oldest and latest.get(one.node) != one for one in stored):
                with contextlib.suppress(OSError):
                    os.unlink(os.path.join(self.folder, name))
                    del self._files[name]

    def _read(self, name: str) -> Sequence[Fact]:
        try:
            return read_document(os.path.join(self.folder, name), _FactFile).facts
        except (OSError, msgspec.DecodeError):  # deleted meanwhile, or emptied by a power cut
            return ()
