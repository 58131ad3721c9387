"""A function job behaves like a fresh `python script.py`."""

import gzip
import subprocess
import sys
import textwrap
import zipfile

import pytest

IMPORTS = """
import copy, random, secrets
from random import gauss, random as uniform, seed
import numpy as np
from numpy.random import normal, default_rng, Generator, MT19937, PCG64, RandomState, SeedSequence
from jobyard import Workflow, expand
"""
SHARED = "gauss(0, 1)", "uniform()", "random.random()", "normal()", "np.random.rand()"
UNSEEDED = (
    "random.Random()",
    "random.SystemRandom()",
    "default_rng()",
    "default_rng(secrets.randbits(128))",
    "default_rng(SeedSequence().spawn(2)[1])",
    "Generator(MT19937())",
    "RandomState()",
)
SEEDED = (
    "random.Random(1)",
    "copy.deepcopy(random.Random('text'))",
    "default_rng(1)",
    "default_rng(0x9F3B1C7E5A2D48608B7F6E5D4C3B2A19)",
    "Generator(PCG64(1).jumped())",
    "RandomState(1)",
)
WAYS = pytest.mark.parametrize("as_script", [False, True], ids=["loaded", "as a script"])


def write_draws(project, top, generators):
    """Each replicate writes a number from every generator. `plain.py` prints the same."""
    head = f"{IMPORTS}{top}\nOWN = [{', '.join(generators)}]\nbound = OWN[0].random\n"
    head += f"def draw():\n    return [{', '.join(SHARED)}, bound(), *(g.random() for g in OWN)]\n"
    project.write("plain.py", f"{head}print(*draw())")
    rest = """
        wf = Workflow()
        @wf.rule("replicate", output="draw{n}")
        def replicate(job):
            job.output[0].write_text(" ".join(map(str, draw())))
        wf.job("other", output="other")(lambda job: job.output[0].touch())
        wf.target(expand("draw{n}", n=range(3)), "other")
        if __name__ == "__main__":
            wf.run()
    """
    project.write("workflow.py", head + textwrap.dedent(rest))


def python(project, file):
    done = subprocess.run(
        [sys.executable, file], cwd=project.path, env=project.env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def run(project, as_script):
    return python(project, "workflow.py") if as_script else project.run()


@WAYS
def test_unseeded_generators_differ_between_jobs_and_rerun_nothing(project, as_script):
    write_draws(project, "random.random(), normal()", UNSEEDED)
    run(project, as_script)
    numbers = [number for n in range(3) for number in project.read(f"draw{n}").split()]
    assert len(set(numbers)) == len(numbers) == 3 * (len(SHARED) + 1 + len(UNSEEDED))
    assert "Nothing to do" in project.run().stdout


@WAYS
def test_seeded_generators_give_what_a_script_gives(project, as_script):
    write_draws(project, "seed(5); np.random.seed(6); gauss(0, 1), normal()", SEEDED)
    run(project, as_script)
    expected = python(project, "plain.py").strip()
    assert [project.read(f"draw{n}") for n in range(3)] == [expected] * 3
    assert "Nothing to do" in project.run().stdout


def test_a_new_seed_reruns_the_functions_that_draw(project):
    write_draws(project, "seed(5)", SEEDED[:1])
    project.run()
    write_draws(project, "seed(6)", SEEDED[:1])
    jobs = project.json("run", "-n")["jobs"]
    assert [job["reason"] for job in jobs] == ["the seed of random changed"] * 3


def test_what_is_left_open_or_running_is_finished(project):
    project.write("table.py", "files = []\n")
    project.workflow("""
        import atexit, ctypes, gzip, sys, table, threading, time, zipfile
        from pathlib import Path
        KEPT = []

        class Report:
            def __init__(self):
                self.file = open("deleted", "w")

            def __del__(self):
                self.file.write("whole")
                self.file.close()

        def late():
            threading.main_thread().join()
            table.files.append(open("thread", "w"))
            table.files[-1].write("whole")

        @wf.job("leave", output="module global cycle a.gz a.zip c thread handler deleted".split())
        def leave(job):
            assert [Path(word).name for word in sys.argv] == ["workflow.py"]
            cycle = [open("cycle", "w")]
            cycle.append(cycle)
            KEPT.extend([open("global", "w"), gzip.open("a.gz", "wt")])
            table.files += open("module", "w"), zipfile.ZipFile("a.zip", "w"), Report()
            for file in cycle[0], table.files[0], *KEPT:
                file.write("whole")
            table.files[1].writestr("member", "whole")
            libc = ctypes.CDLL(None)
            libc.fopen.restype = ctypes.c_void_p
            libc.fputs(b"whole", ctypes.c_void_p(libc.fopen(b"c", b"w")))
            threading.Thread(target=late).start()
            threading.Thread(target=time.sleep, args=[3600], daemon=True).start()
            atexit.register(Path("handler").write_text, "whole")
    """)
    project.run()
    names = "module", "global", "cycle", "c", "thread", "handler", "deleted"
    assert {name: project.read(name) for name in names} == dict.fromkeys(names, "whole")
    assert gzip.decompress((project / "a.gz").read_bytes()) == b"whole"
    assert zipfile.ZipFile(project / "a.zip").read("member") == b"whole"


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_file_that_cannot_be_flushed_fails_the_job(project):
    project.workflow("""
        KEPT = []

        @wf.job("fill")
        def fill(job):
            KEPT.append(open("/dev/full", "w"))
            KEPT[0].write("lost")
    """)
    assert "Cannot write /dev/full" in project.run(expect=1).stderr


@WAYS
def test_processes_start_in_every_way(project, as_script):
    project.workflow("""
        import dataclasses, multiprocessing
        from concurrent.futures import ProcessPoolExecutor

        @dataclasses.dataclass
        class Box:
            value: int

        def square(box):
            return Box(box.value**2)

        @wf.job("pools", output="squares")
        def pools(job):
            boxes = []
            for method in None, *multiprocessing.get_all_start_methods():
                with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
                    boxes.append(pool.submit(square, Box(3)).result())
            job.output[0].write_text(str(boxes == [Box(9)] * 4))

        if __name__ == "__main__":
            wf.run()
    """)
    run(project, as_script)
    assert project.read("squares") == "True"


def test_bytecode_of_another_python_is_refused(project):
    project.workflow("""
        import sys
        wf.job("body", output="out")(lambda job: job.output[0].touch())
        real = sys.version_info
        class Other(tuple):
            major, minor = 3, 99
        sys.version_info = Other(real)
    """)
    said = project.run(expect=1).stderr
    assert "needs Python 3.99" in said and "`python` option" in said
    assert not (project / "out").exists()
