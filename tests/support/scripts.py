"""Python scripts that use an `Executor`, and what must hold for them on every site."""

import subprocess
import sys
import textwrap
from functools import partial

import pytest
from support.project import Background, complete, until

HEAD = """\
import os, sys, time
from concurrent.futures import *
from pathlib import Path
from jobyard import CallFailed, Executor

def note(word):
    with open(ROOT + "/bodies", "a") as file:
        print(word, file=file)

def await_file(name):
    while name not in os.listdir(ROOT):
        time.sleep(0.02)

def failure(future):
    return f"{type(future.exception()).__name__}: {future.exception()}"
"""


def write_script(project, body, options=None, name="script.py"):
    """The script has `SITE`, the keywords for its site, and `ROOT`, a folder that all nodes see."""
    constants = f"SITE, ROOT = {options or {}!r}, {str(project / '')!r}\n"
    project.write(name, HEAD + constants + textwrap.dedent(body))


def _spawn(project, words, **streams):
    command = [sys.executable, *map(str, words)]
    return subprocess.Popen(
        command, cwd=project.path, env=project.env, start_new_session=True, **streams
    )


def python(project, *words, expect=0):
    reply = complete(partial(_spawn, project, words or ["script.py"]))
    assert reply.status == expect, reply.text
    return reply


def run_script(project, body, options=None):
    """Give the lines that it prints."""
    write_script(project, body, options)
    return python(project).stdout.splitlines()


def start_script(project, *arguments):
    log = project.path.parent / f"script-{len(project._started)}.log"
    with open(log, "wb") as output:
        process = _spawn(project, ["script.py", *arguments], stdout=output, stderr=output)
    project._started.append(process)
    return Background(process, log)


class ExecutorRuns:
    """A subclass gives the fixture `options`: the keywords of `Executor` for its site."""

    @pytest.fixture
    def options(self):
        return {}

    def test_values_code_and_files_travel(self, project, options):
        project.write("own/__init__.py")
        project.write(
            "own/tools.py", "def size(data):\n    from . import late\n    return late.n(data)"
        )
        project.write("own/late.py", "n = len")
        project.write("words.txt", "four")
        script = """
            from own.tools import size

            def fail():
                raise KeyError("lost")

            with Executor(**SITE) as pool:
                large = pool.submit(lambda data: data * 2, b"x" * 100_000)
                small = pool.submit(Path.read_text, Path("words.txt"))
                both = pool.submit(lambda values: [size(one) for one in values], [large, small])
                failed, killed = pool.submit(fail), pool.submit(os._exit, 3)
            print(len(large.result()), small.result(), both.result())
            print(failure(failed), "in fail" in str(failed.exception().__cause__))
            print(type(killed.exception()).__name__, "exit code 3" in failure(killed))
        """
        assert run_script(project, script, options) == [
            "200000 four [200000, 4]",
            "KeyError: 'lost' True",
            "CallFailed True",
        ]

    def test_a_killed_script_gets_its_calls_back(self, project, options):
        script = """
            def trial(gate=None):
                note(token := os.urandom(4).hex())
                gate and await_file(gate)
                return token

            with Executor(**SITE) as pool:
                early = [pool.submit(trial) for _ in range(2)]
                late = pool.submit(trial, "gate")
                last = pool.submit(lambda *tokens: note("last") or tokens, *early, late)
                print(*(one.result() for one in early), flush=True)
                print(*last.result())
        """
        write_script(project, script, options)
        first = start_script(project)
        until(lambda: len(project.lines("bodies")) == 3 and "\n" in first.text, 120)
        first.kill()
        second = start_script(project)
        until(lambda: second.text.count("\n") == 2)
        assert second.text.startswith("Reusing the calls") and second.text.endswith(first.text)
        project.write("gate")
        tokens = second.finish().splitlines()[2].split()
        assert sorted(project.lines("bodies")) == sorted([*tokens, "last"])
        assert len(set(tokens)) == 3


GRID_SEARCH = """
import joblib, jobyard.joblib
from sklearn.datasets import load_iris
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC

def scores():
    search = GridSearchCV(SVC(), {"C": [0.01, 1]}, cv=2).fit(*load_iris(return_X_y=True))
    return list(search.cv_results_["mean_test_score"])

alone = scores()
with joblib.parallel_config(backend="jobyard", **SITE):
    print(scores() == alone)
"""
