"""A batch system small enough to misbehave on request. Its state is the folder $FAKE_QUEUE.

    submit --name NAME [--array N] [--after IDS] [--memory MB] [--time SECONDS] SCRIPT
    status
    cancel ID...

Nothing starts while the folder has a file `paused`. A job ends in the state that it, or anyone,
writes to ID.verdict; after `requeued` it runs again, and after `forgotten` it is not listed.
"""

import argparse
import contextlib
import itertools
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

QUEUE = Path(os.environ["FAKE_QUEUE"])


def submit(arguments):
    parser = argparse.ArgumentParser()
    for flag in "--name", "--array", "--after", "--memory", "--time", "script":
        parser.add_argument(flag, default="")
    job = parser.parse_args(arguments)
    for number in itertools.count(101):
        with contextlib.suppress(FileExistsError):
            (QUEUE / str(number)).mkdir()
            break
    tasks = range(1, int(job.array or 1) + 1)
    for task in tasks:
        native_id = f"{number}_{task}" if job.array else str(number)
        show(native_id, "queued", job.name, "- Priority")
        if not os.fork():
            os.setsid()
            for stream in range(3):
                os.dup2(os.open(os.devnull, os.O_RDWR), stream)
            shepherd(native_id, task, job)
            return
    print(number)


def show(native_id, *words):
    (part := QUEUE / f"{native_id}.part").write_text(" ".join([native_id, *words]) + "\n")
    part.rename(QUEUE / f"{native_id}.job")


def is_live(number):
    jobs = [*QUEUE.glob(f"{number}.job"), *QUEUE.glob(f"{number}_*.job")]
    return any(job.read_text().split()[1] in ("queued", "running") for job in jobs)


def shepherd(native_id, task, job):
    verdict = QUEUE / f"{native_id}.verdict"
    parents = job.after.split(",") if job.after else []
    while not verdict.exists() and ((QUEUE / "paused").exists() or any(map(is_live, parents))):
        time.sleep(0.1)
    state = verdict.read_text().strip() if verdict.exists() else "requeued"
    while state == "requeued":
        verdict.unlink(missing_ok=True)
        env = os.environ | {"FAKE_TASK": str(task), "FAKE_VERDICT": str(verdict)}
        process = subprocess.Popen(["sh", job.script], env=env, start_new_session=True)
        show(native_id, "running", job.name, "node7")
        deadline = time.monotonic() + float(job.time or "inf")
        while process.poll() is None:
            if time.monotonic() > deadline:
                deadline = float("inf")
                stop(native_id, "out_of_time")
            if (request := QUEUE / f"{native_id}.stop").exists():
                request.unlink()
                os.killpg(process.pid, signal.SIGTERM)
            time.sleep(0.05)
        state = verdict.read_text().strip() if verdict.exists() else "ended"
    show(native_id, state, job.name, "node7")


def stop(native_id, verdict):
    (part := QUEUE / f"{native_id}.{os.getpid()}").write_text(verdict)
    part.rename(QUEUE / f"{native_id}.verdict")
    (QUEUE / f"{native_id}.stop").touch()


def status(_):
    lines = (job.read_text() for job in QUEUE.glob("*.job"))
    print("".join(line for line in lines if " forgotten " not in line), end="")


def cancel(ids):
    for native_id in ids:
        stop(native_id, "cancelled")


if __name__ == "__main__":
    {"submit": submit, "status": status, "cancel": cancel}[sys.argv[1]](sys.argv[2:])
