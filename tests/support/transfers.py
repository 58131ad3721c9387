"""What must hold for a job's files, however they travel. A subclass gives the fixture `route`."""

import contextlib
import os
import shlex
import stat
import subprocess
from dataclasses import dataclass
from itertools import chain

import psutil
from support.project import until
from support.site_runs import PATIENCE, await_events, gated, on, ran_once

LARGE = 3_000_000  # bytes
LOG = (1 << 20) + 1  # the least that a worker keeps in a file of its own

# The test runs this for the job's input, and the job for its output.
FILL = r"""
mkdir -p "$1/deep/er" "$1/empty" "$1.beside" && cd "$1" && shift
for name do printf %s "$name" >"./$name"; done
head -c 3000000 /dev/zero >large; : >nothing; echo x >deep/er/file; ln deep/er/file hard
echo run >program; chmod 751 program; echo secret >private; chmod 600 private; chmod 750 deep
echo y >"$PWD.beside/file"
ln -s program to-file; ln -s deep to-folder; ln -s "../${PWD##*/}.beside/file" to-file-beside
ln -s nowhere dangling; ln -s itself itself; ln -s .. deep/loop; mkfifo pipe
"""
CHECK = r"""
cd "$1" && shift
for name do test "$(cat "./$name")" = "$name"; done
test "$(wc -c <large) $(cat nothing hard to-file to-folder/er/file to-file-beside | tr -d '\n')" \
    = "3000000 xrunxy"
test ! -e dangling
"""


@dataclass
class Route:
    """One way for files to reach a job and come back."""

    site: tuple = ()  # the arguments of `run`
    keywords: str = ""  # of the job
    prefix: str = ""  # of the files' names, if they are URLs
    is_copied: bool = True
    keeps_links: bool = False  # both ends are folders that one machine sees
    odd_names: tuple = ("back\\tslash", "-it's $HOME *[1]", "line\nbreak", "é,", ".a", "x" * 255)
    holds_only_files: bool = False  # so no modes, and no empty folder within another

    def start(self, project):
        return project.start(*self.site)

    def publish(self, project, name):
        """Put a file or folder of the project where the job takes it from."""

    def result(self, project, name):
        """A path here that shows the output as it is now."""
        return project / name


def without_scheduler(**options):
    """The arguments for a site on which each submission is simply a process."""
    commands = {"submit": "sh {script}", "cancel": "true {name}", "synchronous": "true"}
    return on("cluster", poll=1, **commands, **options)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def drafts(project):
    return [*project.path.glob(".jobyard-*"), *project.path.glob("[!.]*/**/.jobyard-*")]


def is_whole(folder):
    sizes = {one.name: one.stat().st_size for one in folder.iterdir()}
    return sizes == {"large": LARGE, **{str(number): 0 for number in range(1, 101)}}


def start_gated_job(project, route):
    """Its output is a folder, which it fills once the file `only.go` exists."""
    command = gated(project, "only") + (
        f"; mkdir {{output}}; cd {{output}}; touch $(seq 100); head -c {LARGE} /dev/zero >large"
    )
    output = f"directory({route.prefix + 'out'!r})"
    project.workflow(f"wf.job('only', output={output}, shell={command!r}, {route.keywords})")
    run = route.start(project)
    await_events(project, "start only")
    return run


def limit_files(processes, size):
    """To a process, a limit on the size of its files is like a disk that fills up."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.rlimit(psutil.RLIMIT_FSIZE, (size, psutil.RLIM_INFINITY))


class TransferContract:
    def test_every_kind_of_file_goes_there_and_comes_back(self, project, route):
        subprocess.run(["sh", "-ec", FILL, "sh", project / "in", *route.odd_names], check=True)
        project.write("fill.sh", FILL)
        project.write("check.sh", CHECK)
        for name in "in", "fill.sh", "check.sh":
            route.publish(project, name)
        names = shlex.join(route.odd_names)
        command = f"sh -ex {{input[1]}} {{input[0]}} {names}\n"
        if not route.holds_only_files:
            command += "test -d {input[0]}/empty -a -x {input[0]}/program\n"
        command += f"sh -e {{input[2]}} {{output[0]}} {names}\n"
        command += f"echo true >{{output[1]}}; chmod +x {{output[1]}}; head -c {LOG} /dev/zero"
        command += "; echo noted >{log}"
        project.workflow(f"""
            at = {route.prefix!r}
            wf.job("only", input=[at + "in", at + "check.sh", at + "fill.sh"], shell={command!r},
                   log="logs/only",
                   output=[directory(at + "out"), at + "-a 'tool'"], {route.keywords})
        """)
        route.start(project).finish(seconds=PATIENCE)

        out, tool = route.result(project, "out"), route.result(project, "-a 'tool'")
        subprocess.run(["sh", "-exc", CHECK, "sh", out, *route.odd_names], check=True)
        assert tool.read_text() == "true\n"
        if not route.holds_only_files:
            assert (out / "empty").is_dir() and os.access(tool, os.X_OK)
            modes = [mode(out / name) for name in ("program", "private", "deep")]
            assert modes == [0o751, 0o600, 0o750]
        for name in "dangling", "itself", "deep/loop", "to-folder":
            assert (out / name).is_symlink() == route.keeps_links, name
        assert os.path.lexists(out / "deep/loop") == route.keeps_links
        if route.is_copied:
            assert not (out / "to-file").is_symlink() and not (out / "pipe").exists()
        assert project.jobyard("logs", "only").stdout.count("\0") == LOG
        assert project.read("logs/only") == "noted\n"
        assert not drafts(project)
        assert "Nothing to do" in project.run(*route.site).stdout

    def test_a_log_may_lie_in_an_output_folder(self, project, route):
        if route.prefix:
            return  # a log cannot be a URL
        for word, code in ("bad", 1), ("good", 0):
            command = f"mkdir -p {{output}}; touch {{output}}/x; echo {word} >{{log}}; exit {code}"
            project.workflow(f"""
                wf.job("only", output=directory("out"), log="out/log", shell={command!r},
                       {route.keywords})
            """)
            route.start(project).finish(expect=code, seconds=PATIENCE)
            assert project.read("out/log") == f"{word}\n"
            assert (project / "out/x").exists() == (code == 0)
        assert not list(project.path.glob("out.*"))
        assert "Nothing to do" in project.run(*route.site).stdout

    def test_a_controller_killed_as_the_files_arrive_costs_no_work(self, project, route):
        run = start_gated_job(project, route)
        project.write("only.go")

        def has_begun():
            names = (name for _, _, names in os.walk(project.path) for name in names)
            return not {"1", "object"}.isdisjoint(names) or route.result(project, "out").exists()

        until(has_begun, PATIENCE, pause=0.002)
        run.kill()
        if route.is_copied and not route.holds_only_files:
            assert not (out := route.result(project, "out")).exists() or is_whole(out)
        project.run(*route.site, seconds=PATIENCE)
        assert is_whole(route.result(project, "out")) and ran_once(project, "only")
        assert not drafts(project) and not list(project.path.glob("*.kept-*"))


class CopyContract(TransferContract):
    """For a route on which a process of this machine writes the outputs' copies."""

    def test_a_full_disk_shows_no_part_and_costs_only_the_copy(self, project, route):
        run = start_gated_job(project, route)
        controller = psutil.Process(run.pid)
        limit_files([controller, *project.workers()], LARGE // 2)
        project.write("only.go")

        def is_reported():
            replies = (project.jobyard(verb, "only", expect=None) for verb in ("logs", "why"))
            return any("File too large" in one.text for one in chain([run], replies))

        until(is_reported, PATIENCE, pause=0.5)
        assert not route.result(project, "out").exists()
        limit_files([controller, *project.processes()], psutil.RLIM_INFINITY)
        if run.process.wait(PATIENCE):  # a buffer's job is held, and any other copy is tried again
            assert project.states() == {"only": "held"}
            project.jobyard("release", "only")
            project.run(*route.site, seconds=PATIENCE)
        assert is_whole(route.result(project, "out")) and ran_once(project, "only")
        assert not drafts(project)
