"""python tests/campaign SEEDS: run the fault campaign. See docs/guarantees.md."""

from __future__ import annotations

import argparse
import gc
import importlib
import json
import os
import pkgutil
import resource
import shutil
import sys
import tempfile
import traceback
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from campaign.breakages import BREAKAGES
from campaign.story import Story

_MOST_CPU = 60  # seconds for one seed
_leave, _open = os._exit, open


def main() -> int:
    parser = argparse.ArgumentParser(prog="python tests/campaign")
    parser.add_argument("seeds", nargs="+", help="such as 7, or 0-299")
    parser.add_argument("-j", type=int, default=1, help="how many run at once")
    parser.add_argument("-v", action="store_true", help="print all that happens")
    parser.add_argument("--break", dest="breakage", choices=BREAKAGES, help="spoil Jobyard first")
    parser.add_argument("--until", metavar="TEXT", help="stop at the first failure that says this")
    parser.add_argument("--keep", action="store_true", help="keep the folders")
    options = parser.parse_args()
    bounds = [[int(number) for number in text.split("-")] for text in options.seeds]
    _import_everything()
    totals, faults, digest = Counter(), Counter(), 0
    for seed, result in _results([n for b in bounds for n in range(b[0], b[-1] + 1)], options):
        if options.v:
            print(result.get("log", ""))
        totals.update(result.get("totals", {}), seeds=1, failed=bool(result["problem"]))
        faults.update(result.get("faults", ()))
        digest ^= zlib.crc32(result.get("log", "").encode())
        if result["problem"]:
            broken = f" --break {options.breakage}" if options.breakage else ""
            print(f"seed {seed}: {result['problem']}")
            print(f"  replay: {sys.executable} {sys.argv[0]} {seed} -v{broken}", flush=True)
            if options.until and options.until in result["problem"]:
                break
    print("faults:", ", ".join(f"{number} {name}" for name, number in sorted(faults.items())))
    print(", ".join(f"{number} {name}" for name, number in totals.items()), f"[{digest:08x}]")
    return int(totals["failed"] > 0)


def _import_everything() -> None:
    """Once for all seeds, and before the standard library is tampered with."""
    for name in "control", "plan", "schedule", "sites", "buffers", "pools", "notify", "cli":
        package = importlib.import_module(f"jobyard.{name}")
        for module in pkgutil.walk_packages(package.__path__, f"jobyard.{name}."):
            importlib.import_module(module.name)
    for name in "ctypes", "psutil", "tomllib", "jobyard.worker.preconditions":
        importlib.import_module(name)
    gc.freeze()


def _results(seeds: list[int], options: argparse.Namespace) -> Iterator[tuple[int, dict]]:
    """Each seed has a process and a folder to itself."""
    running: dict[int, tuple[int, str]] = {}
    try:
        while seeds or running:
            while seeds and len(running) < options.j:
                seed, memory = seeds.pop(0), "/dev/shm" if os.path.isdir("/dev/shm") else None
                folder = tempfile.mkdtemp(prefix="jobyard-campaign-", dir=memory)
                running[os.fork() or _play(seed, folder, options.breakage)] = seed, folder
            pid, status = os.wait()
            seed, folder = running.pop(pid)
            if status:
                result = {"problem": f"the simulation died, with status {status}"}
            else:
                result = json.loads(Path(folder, "result").read_text().replace(folder, ""))
            print(f"kept {folder}") if options.keep else shutil.rmtree(folder)
            yield seed, result
    finally:
        for pid, (_, folder) in running.items():
            os.waitpid(pid, 0)
            shutil.rmtree(folder)


def _play(seed: int, folder: str, breakage: str | None):
    def conclude(problem: str, story: Story):
        totals = {"steps": story.kernel.steps, "attempts": len(story.promises.orders)}
        result = {"problem": problem, "totals": totals, "faults": story.faults}
        with _open(f"{folder}/result", "w") as file:
            json.dump(result | {"log": "\n".join(story.log)}, file)
        _leave(0)

    try:
        resource.setrlimit(resource.RLIMIT_CPU, (_MOST_CPU, _MOST_CPU))
        gc.disable()  # a killed process must not tidy up
        os.environ |= {"XDG_STATE_HOME": folder, "XDG_CONFIG_HOME": folder}
        tempfile.tempdir = folder
        os.mkdir(f"{folder}/project")
        os.chdir(f"{folder}/project")
        story = Story(seed, conclude)
        if breakage:
            BREAKAGES[breakage]()
        story.tell()
    except BaseException:
        traceback.print_exc(file=sys.__stderr__)
    _leave(1)


if __name__ == "__main__":
    if os.environ.get("PYTHONHASHSEED") != "0":  # the order of a set of names is part of a seed
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONHASHSEED": "0"})
    sys.exit(main())
