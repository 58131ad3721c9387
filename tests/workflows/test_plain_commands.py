"""A command that is run without a shell has the effects that bash would give it."""

import os
import subprocess

from support.project import until

COMMANDS = [
    "cat < in > out",
    "cat <in >>old",
    "cat in >old",
    "cat in absent > out 2>&1",
    "cat in absent 2>&1 > out",
    "cat in absent > out 2> errors",
    "cat absent 2>>old",
    "seq 2 > out",
    "seq 1 2> out",
    "seq 1 3> out",
    "cat < absent > out",
    "cat in > no/folder",
    "cat in > /dev/null",
    "no-such-program > out",
    "./bare-script > out",
]


def prepare(folder):
    folder.mkdir()
    (folder / "in").write_text("input\n")
    (folder / "old").write_text("something older\n")
    (folder / "bare-script").write_text("echo ${BASH_VERSION:+bash}\n")
    (folder / "bare-script").chmod(0o755)


def contents(folder):
    files = (path for path in folder.iterdir() if path.is_file())
    return {path.name: (path.read_text(), path.stat().st_mode) for path in files}


def test_redirections_mean_what_they_do_in_bash(project, tmp_path):
    runs = {}
    for number, command in enumerate(COMMANDS):
        prepare(folder := project / str(number))
        project.write(f"{number}.txt", command)
        runs[command] = folder, project.start("-C", folder, f"../{number}.txt")
    for number, (command, (folder, run)) in enumerate(runs.items()):
        prepare(twin := tmp_path / f"twin{number}")
        argv = ["bash", "--norc", "-euo", "pipefail", "-c", command]
        bash = subprocess.run(argv, cwd=twin, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        run.finish(expect=int(bool(bash.returncode)))
        assert contents(folder) == contents(twin), command
        assert project.history("-C", folder)[0]["exit_code"] == bash.returncode, command
        assert project.jobyard("logs", "-C", folder).stdout == bash.stdout.decode(), command


def test_a_job_that_waits_to_open_a_pipe_holds_up_no_other(project):
    os.mkfifo(project / "pipe")
    project.write("commands.txt", "cat < pipe > out\nseq 3 > pipe\n")
    run = project.start("commands.txt", "-j", 2)
    until(lambda: project.lines("out") == ["1", "2", "3"])
    run.finish()
