"""A pool beside a project, and copies that a test can hold up."""

import json
import os
from pathlib import Path

from jobyard.pools.ledger_file import FOLDER, LedgerFile

COPY = 'cp -R "$JOBYARD_SOURCE" "$JOBYARD_DESTINATION"'


def gate(name):
    """Says that it is there, and waits for a file."""
    return f"touch at-{name}; until [ -e go-{name} ] || [ -e go ]; do sleep 0.05; done"


def gate_for(job):
    return f'if [ "$JOBYARD_JOB" = {job} ]; then {gate(job)}; fi'


class Pool:
    def __init__(self, project, path=None, name="fast", commands=None, **settings):
        self.path = Path(path or project.path.parent / name)
        settings = {"path": str(self.path), "capacity": "10M", "granularity": "1M", **settings}
        tables = {f"pools.{name}": settings, f"pools.{name}.commands": commands or {}}
        with open(project / "jobyard.toml", "a") as file:
            for title, table in tables.items():
                file.write(f"[{title}]\n")
                file.writelines(f"{key} = {json.dumps(value)}\n" for key, value in table.items())

    def entries(self):
        return LedgerFile(str(self.path)).read().entries.values()

    def states(self):
        return {one.title: one.state for one in self.entries()}

    def is_empty(self):
        return os.listdir(self.path) == [FOLDER] and not self.states()
