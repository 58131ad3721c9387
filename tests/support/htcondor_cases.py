"""Small submit and DAG projects, from tests/htcondor/cases.

In those files `=== NAME ok|fails` opens a project, and `--- PATH [FLAG...]` one of its files, of
which the first is the one to run. A script is executable, unless its flag is `plain`. The flags
`crlf` and `bom` say how a file is saved. A project marked `only-on-htcondor` is refused elsewhere.
"""

import re
import time
from dataclasses import dataclass
from pathlib import Path

from support.project import Project

# What each runner keeps for itself. A user log has times and addresses in it.
_NOT_RESULTS = re.compile(r"\.jobyard/.*|.*\.dag\..*|.*\.log")


@dataclass
class Case:
    name: str
    succeeds: bool
    files: dict
    needs_htcondor: bool

    @property
    def main(self):
        return next(iter(self.files))

    @staticmethod
    def environment(folder):
        return {"PWD": str(folder), "OUTSIDE": "outside", "NOW": str(int(time.time()))}

    def write(self, folder):
        for name, (text, flags) in self.files.items():
            path = folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            text = "\ufeff" * ("bom" in flags) + text
            path.write_text(text, newline="\r\n" if "crlf" in flags else "\n")
            if text.startswith("#!") and "plain" not in flags:
                path.chmod(0o755)


def results(folder):
    """Every file's text by its path, with cluster numbers made alike."""
    return {
        re.sub(r"cluster\d+", "clusterN", name): re.sub(r"cluster\d+", "clusterN", path.read_text())
        for path in sorted(folder.rglob("*"))
        if path.is_file() and not _NOT_RESULTS.fullmatch(name := str(path.relative_to(folder)))
    }


def _read():
    for source in sorted(Path(__file__).parents[1].glob("htcondor/cases/*.txt")):
        for block in re.split(r"(?m)^=== ", source.read_text())[1:]:
            heading, *parts = re.split(r"(?m)^--- ", block)
            files = {}
            for part in parts:
                line, _, text = part.partition("\n")
                files[line.split()[0]] = text.rstrip("\n") + "\n", line.split()[1:]
            name, verdict, *marks = heading.split()
            yield Case(
                name, {"ok": True, "fails": False}[verdict], files, marks == ["only-on-htcondor"]
            )


CASES = {case.name: case for case in _read()}


def run_case(case, project, *arguments):
    case.write(project.path)
    project.env |= case.environment(project.path)
    return project.run(case.main, "-q", *arguments, expect=None)


def assert_as_here(name, project, *arguments):
    """The case ends with these arguments as it does on this machine."""
    (root := project.path.parent / "here").mkdir()
    here = Project(root)
    status = run_case(CASES[name], here).status
    reply = run_case(CASES[name], project, *arguments)
    assert (reply.status, results(project.path)) == (status, results(here.path)), reply.text
