"""The same graphs, written for each tool, and the checks that they really ran."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from bench.harness import CORES, JOBYARD, require
from jobyard.system.processes import BASH

TOUCH = "touch @"  # @ is the output
SHELL = "touch @ && true"  # no tool runs this without a shell
BUILT_IN = "echo @ > @"  # nothing but the shell starts, so its own cost shows most
NINJA_WITH_BASH = "ninja with bash"

_FLAT = """\
wf.rule("one", output="out/{{i}}", shell={command!r})
wf.target(expand("out/{{i}}", i=range({jobs})))
"""
_CHAINS = """\
wf.rule("a", output=r"out/a{{i,\\d+}}", shell={command!r})
wf.rule("b", input="out/a{{i}}", output="out/b{{i}}", shell={command!r})
wf.rule("c", input="out/b{{i}}", output="out/c{{i}}", shell={command!r})
wf.rule("all", input=expand("out/c{{i}}", i=range({chains})), output="out/all", shell={command!r})
"""


@dataclass(frozen=True)
class Workload:
    """Independent jobs; or chains of three, and one job that gathers them."""

    size: int
    chained: bool = False
    command: str = TOUCH

    def __str__(self) -> str:
        return f"{self.jobs:,} x `{self.command}`" + " in chains" * self.chained

    @property
    def jobs(self) -> int:
        return self.size // 3 * 3 + 1 if self.chained else self.size

    def edges(self) -> Iterator[tuple[str, list[str]]]:
        """Each output and its inputs."""
        if not self.chained:
            yield from ((f"out/{i}", []) for i in range(self.size))
            return
        chains = range(self.size // 3)
        for i in chains:
            yield f"out/a{i}", []
            yield f"out/b{i}", [f"out/a{i}"]
            yield f"out/c{i}", [f"out/b{i}"]
        yield "out/all", [f"out/c{i}" for i in chains]

    def check_made(self, folder: Path) -> None:
        made = stamps(folder)
        require(len(made) == self.jobs, f"{len(made):,} outputs, not {self.jobs:,}")
        for output, inputs in self.edges():
            require(output in made, f"{output} was not made")
            require(all(made[i] <= made[output] for i in inputs), f"{output} was made too early")
            if self.command == BUILT_IN:
                require((folder / output).read_text() == output + "\n", f"{output} is wrong")

    def check_listed(self, folder: Path) -> None:
        require(not stamps(folder), "the dry run made outputs")
        with open(folder / "log") as log:
            unlisted = {self.command.replace("@", output) for output, _ in self.edges()}
            unlisted.difference_update(map(str.strip, log))
        require(not unlisted, f"the dry run left out {len(unlisted):,} commands")


def stamps(folder: Path) -> dict[str, int]:
    return {f"out/{entry.name}": entry.stat().st_mtime_ns for entry in os.scandir(folder / "out")}


def write(tool: str, work: Workload, folder: Path) -> list[str]:
    """Set the folder up, and return the command. With `-n` after it, that is a dry run."""
    (folder / "out").mkdir()
    if tool == "jobyard":
        rules = (_CHAINS if work.chained else _FLAT).format(
            command=work.command.replace("@", "{output}"), jobs=work.size, chains=work.size // 3
        )
        header = "from jobyard import Workflow, expand\nwf = Workflow()\n"
        (folder / "workflow.py").write_text(header + rules)
        return [JOBYARD, "run", f"-j{CORES}"]
    if tool in ("ninja", NINJA_WITH_BASH):
        command = work.command.replace("@", "$out")
        if tool == NINJA_WITH_BASH:  # ninja starts `sh` whatever it is told, so that makes way
            command = "exec " + shlex.join([*BASH, "-c", command])
        with open(folder / "build.ninja", "w") as file:
            file.write(f"rule job\n  command = {command}\n")
            file.writelines(f"build {out}: job {' '.join(ins)}\n" for out, ins in work.edges())
        return ["ninja", f"-j{CORES}"]
    goals = "out/all" if work.chained else " ".join(out for out, _ in work.edges())
    recipe = work.command.replace("@", "$@")
    with open(folder / "Makefile", "w") as file:
        file.write(f".DELETE_ON_ERROR:\n.PHONY: all\nall: {goals}\n")
        file.writelines(f"{out}: {' '.join(ins)}\n\t{recipe}\n" for out, ins in work.edges())
    return ["make", "-rR", f"-j{CORES}"]  # without its built-in rules, make is at its fastest
