"""Run `snakemake` and `jobyard` in processes forked from one that has imported both."""

import atexit
import multiprocessing
import os
import re
import sys

from support.project import Reply

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    ["jobyard.formats.snakemake.warm", "jobyard.cli.run", "jobyard.control.run", __name__]
)


def assert_idle(reply):
    assert reply.status == 0 and re.search("Nothing to (be done|do)", reply.text), reply.text


def forked(program, folder, *arguments, env=None, seconds=200):
    log = f"{folder}.log"
    command = [program, *map(str, arguments)]
    process = _FORKS.Process(target=_main, args=(command, folder, dict(env or os.environ), log))
    process.start()
    process.join(seconds)
    process.kill()
    process.join()
    with open(log, errors="replace") as file:
        return Reply(process.exitcode, file.read(), "")


def _main(command, folder, environment, log):
    from snakemake.cli import main as snakemake

    from jobyard.cli import main as jobyard

    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment, PWD=str(folder))
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    sys.argv = command
    try:
        {"snakemake": snakemake, "jobyard": jobyard}[command[0]]()
    finally:
        atexit._run_exitfuncs()
