"""Run real jobs on Slurm and a network file system, kill things at random, and check the promises.

tests/clusters/run slurm --exec python tests/campaign/slurm_soak.py JOBS [SEED]
"""

import contextlib
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from random import Random

import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))

from support.project import Project
from support.sharedfs import SharedProject

from jobyard.model.messages import Entry, Receipt
from jobyard.system.mailbox import Reader

# A job holds a lock while it runs, and writes its output in two parts. What it sees goes to `log`.
WORKFLOW = """
    GUARD = (
        "exec 9>>$SERVER/locks/$JOBYARD_JOB; flock -n -E 75 9 || "  # it also fails if killed
        "{ test $? = 75 && echo overlap $JOBYARD_JOB $JOBYARD_TOKEN >>$SERVER/log; exit 1; }; "
        "echo start $JOBYARD_JOB $JOBYARD_TOKEN >>$SERVER/log; "
    )
    POLICY = dict(max_starts=1000, retries=1000)
    wf.rule("first", output=temp("first/{n}"), **POLICY,
            shell=GUARD + "echo {wildcards.n} >{output}; sleep 0.01; echo whole >>{output}")
    wf.rule("second", input="first/{n}", output="second/{n}", **POLICY,
            shell=GUARD + "mapfile -t got <{input}; printf '%s ' \\"${got[@]}\\" >{output}")
    wf.target(expand("second/{n}", n=range(int(wf.config["pairs"]))))
"""


def main(jobs: int, seed: int = 0) -> None:
    with contextlib.closing(SharedProject("soak")) as project:
        project.env["SERVER"] = str(project / "")
        print("Working in", project / "", "which is kept until the testbed next starts")
        project.workflow(WORKFLOW)
        (project / "locks").mkdir()
        arguments = ["-q", "--on", "slurm", "--pilots", 3, "--set", f"pairs={jobs // 2}"]
        arguments += ["-o", "pilot_cores=4", "-o", "poll=3", "--grace", "1s"]
        began, kills = time.monotonic(), storm(project, arguments, Random(seed))
        seconds, starts = time.monotonic() - began, len(project.lines("log"))
        project.run(*arguments)
        assert len(project.lines("log")) == starts, "a run after the last one had something to do"
        check(project, jobs // 2)
        killed = ", ".join(f"{number} {name}s" for name, number in sorted(kills.items()))
        print(f"{jobs} jobs, {starts} starts, {seconds:.0f} s; killed {killed}. The promises held.")


def storm(project: Project, arguments: list, random: Random) -> Counter:
    kills, run, seen = Counter(), project.start(*arguments), 0
    while run.process.poll() is None:
        time.sleep(random.uniform(0.5, 8))
        if (starts := len(project.lines("log"))) == seen:  # so that it is sure to end
            continue
        seen, victim = starts, random.choice(["controller", "worker", "allocation"])
        if victim == "controller":
            run.kill()
            run = project.start(*arguments)
            kills[victim] += 1
        elif victim == "worker" and (found := workers(project)):
            with contextlib.suppress(psutil.Error):
                random.choice(found).kill()
                kills[victim] += 1
        elif victim == "allocation" and (found := allocations(project)):
            subprocess.run(["scancel", random.choice(found)], check=False)
            kills[victim] += 1
    run.finish()
    return kills


def workers(project: Project) -> list[psutil.Process]:
    return [
        process
        for process in psutil.process_iter(["cwd", "cmdline"])
        if process.info["cwd"] == str(project.path)
        and "jobyard.pilot" in (process.info["cmdline"] or ())
    ]


def allocations(project: Project) -> list[str]:
    listing = subprocess.check_output(["squeue", "-hrt", "R", "-o", "%i %Z"], text=True)
    return [line.split()[0] for line in listing.splitlines() if line.endswith(str(project.path))]


def check(project: Project, pairs: int) -> None:
    succeeded = {
        entry.token
        for journal in (project / ".jobyard/allocations").glob("*/*.journal")
        for entry in Reader(str(journal), Entry).read()
        if type(entry) is Receipt and entry.outputs is not None
    }
    finished = set()
    for event, job, token in map(str.split, project.lines("log")):
        assert event == "start", f"promise 3: two attempts of {job} ran at once"
        assert job not in finished, f"promise 2: {job} had a receipt, and ran again"
        finished.update([job] if int(token) in succeeded else [])
    assert len(finished) == 2 * pairs, f"promise 1: only {len(finished)} jobs have a receipt"
    for n in range(pairs):
        assert project.read(f"second/{n}") == f"{n} whole ", f"promise 4: second/{n} is wrong"
    assert not any((project / "first").iterdir()), "promise 6: temporary files are left"


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
