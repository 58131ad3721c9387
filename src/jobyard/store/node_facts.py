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


class _Page(Document):
    facts: Sequence[Fact]


_PREFIX: Final = "site-"  # so that no site's name means anything to the file system


def _root() -> str:
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return os.path.abspath(os.path.join(home, "jobyard", "nodes"))


def sites_with_facts() -> list[str]:
    names = os.listdir(_root()) if os.path.isdir(_root()) else []
    return sorted(unquote(name.removeprefix(_PREFIX)) for name in names if name.startswith(_PREFIX))


class NodeFacts:
    def __init__(self, site: str) -> None:
        self.folder = os.path.join(_root(), _PREFIX + quote(site, safe=""))
        self._pages: dict[str, Sequence[Fact]] = {}

    @property
    def facts(self) -> list[Fact]:
        return [fact for _, page in sorted(self._pages.items()) for fact in page]

    def refresh(self) -> bool:
        """Whether others have changed anything. Raises `JobyardError` for a newer format."""
        try:
            names = {name for name in os.listdir(self.folder) if name.endswith(".json")}
        except OSError:
            names = set()
        changed = names != self._pages.keys()
        self._pages = {name: self._pages.get(name) or self._read(name) for name in names}
        return changed

    def add(self, facts: Sequence[Fact]) -> None:
        """Raises `OSError`. Also deletes the files that no longer count."""
        name = f"{time.time_ns():020}-{os.urandom(4).hex()}.json"
        os.makedirs(self.folder, exist_ok=True)
        write_document(os.path.join(self.folder, name), _Page(facts))
        self._pages[name] = tuple(facts)
        latest = {
            fact.node: fact
            for fact in sorted(self.facts, key=lambda fact: fact.time)
            if fact.finding in DECISIONS
        }
        oldest = time.time() - LIFETIME
        for name, page in list(self._pages.items()):
            if page and all(fact.time < oldest and latest.get(fact.node) != fact for fact in page):
                with contextlib.suppress(OSError):
                    os.unlink(os.path.join(self.folder, name))
                    del self._pages[name]

    def _read(self, name: str) -> Sequence[Fact]:
        try:
            return read_document(os.path.join(self.folder, name), _Page).facts
        except (OSError, msgspec.DecodeError):  # deleted meanwhile, or emptied by a power cut
            return ()
