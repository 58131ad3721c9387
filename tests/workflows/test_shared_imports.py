"""Function jobs import installed packages once, and cannot tell."""

import json
import sys
import textwrap

import pytest
from support.project import until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere each job imports")

PACKAGE = """
import os, random
import numpy.random
THREADS, MODE = os.environ.get("OMP_NUM_THREADS"), os.environ.get("MODE")
GENERATORS = random.Random(), numpy.random.default_rng(), numpy.random, random
SEEDED = random.Random(1)
VERSION, seen = 1, []
os.environ["SET_BY_PACKAGE"] = "yes"
if job := os.environ.get("JOBYARD_JOB"):
    with open("imports", "a") as file:
        print(job, file=file)
"""


def run(project, body, *, top="import heavy", package="", more="", expect=0):
    """Run three jobs in turn, and give what each one's `body` returns."""
    project.write("site-packages/heavy/__init__.py", PACKAGE + package)
    project.workflow(f"""
import json, os, sys
sys.path.append(os.path.abspath("site-packages"))
{top}
def body(job):
{textwrap.indent(textwrap.dedent(body), "    ")}

for n in range(3):
    wf.job(f"j{{n}}", output=f"out{{n}}", after=[f"j{{n - 1}}"] * bool(n), {more})(body)
""")
    project.run("--cores", 2, expect=expect)
    return [json.loads(project.read(f"out{n}")) for n in range(3)]


def writes(expression):
    return f"job.output[0].write_text(json.dumps({expression}))"


def test_a_package_is_imported_once_and_all_else_starts_anew(project):
    project.write("own.py", "import heavy\nopen('own', 'a').write('x')\n")
    body = "own.heavy.seen.append(1)\nprint('from', job.id)\n" + writes(
        "[[one.random() for one in own.heavy.GENERATORS], own.heavy.SEEDED.random(),"
        " own.heavy.seen, os.environ['SET_BY_PACKAGE'], os.environ['JOBYARD_JOB']]"
    )
    results = run(project, body, top="import own")
    assert project.lines("imports") == ["j0"]
    assert project.read("own") == "x" * 4
    assert len({number for one in results for number in one[0]}) == 12
    assert [one[1:] for one in results] == [[results[0][1], [1], "yes", f"j{n}"] for n in range(3)]
    assert project.jobyard("logs", "j2").stdout.strip() == "from j2"


def test_a_package_sees_each_jobs_number_of_threads(project):
    body = "import heavy\n" + writes("heavy.THREADS")
    assert run(project, body, top="", more="cores=1 + n % 2") == ["1", "2", "1"]
    assert project.lines("imports") == ["j0", "j1"]


@pytest.mark.parametrize("setting", ["os.environ['MODE'] = 'set'", "import settings"])
def test_a_variable_that_is_set_before_an_import_counts(project, setting):
    project.write("settings.py", "import os\nos.environ['MODE'] = 'set'\n")
    assert run(project, f"{setting}\nimport heavy\n" + writes("heavy.MODE"), top="") == ["set"] * 3


@pytest.mark.parametrize(
    "package",
    [
        "import _thread, time\n_thread.start_new_thread(time.sleep, (9,))",
        "import socket\nconnection = socket.socketpair()",
        "import own",
    ],
    ids=["thread", "descriptor", "user's module"],
)
def test_a_package_that_is_not_safe_to_fork_is_imported_by_each_job(project, package):
    project.write("own.py")
    run(project, writes("heavy.VERSION"), package=package)
    assert project.lines("imports") == ["j0", "j1", "j2"]


def test_an_upgrade_reaches_the_next_job(project):
    body = """
        import heavy, pathlib
        draft = pathlib.Path("site-packages/draft")
        draft.write_text(open(heavy.__file__).read() + "\\nVERSION += 1")
        draft.rename(heavy.__file__)
    """
    body = textwrap.dedent(body) + writes("heavy.VERSION")
    assert run(project, body, top="", expect=2) == [1, 2, 3]  # and the run asks about the mixture


def test_jobs_go_on_when_the_process_that_forks_them_is_killed(project):
    body = """
        import heavy, pathlib, psutil, time
        note = pathlib.Path("worker")
        if job.id == "j0":
            note.write_text(str(os.getppid()))
        if job.id == "j1":
            while os.getppid() != int(note.read_text()):  # the worker has yet to adopt it
                time.sleep(0.01)
            for other in psutil.Process().parent().children():
                if other.pid != os.getpid():
                    other.kill()
    """
    assert run(project, textwrap.dedent(body) + writes("job.id"), top="") == ["j0", "j1", "j2"]
    assert project.lines("imports") == ["j0", "j2"]


def test_many_short_jobs_each_get_a_process_of_their_own(project):
    project.workflow("""
        import os, numpy

        @wf.rule("draw", output="out/{n}")
        def draw(job):
            print(job.id)
            assert os.environ["JOBYARD_JOB"] == job.id and os.getpgrp() == os.getpid()
            job.output[0].write_text(str(numpy.random.rand()))

        wf.target(expand("out/{n}", n=range(40)))
    """)
    project.run()
    assert len({project.read(f"out/{n}") for n in range(40)}) == 40
    assert project.jobyard("logs", "draw[n=30]").stdout.strip() == "draw[n=30]"
    until(lambda: not project.processes())
