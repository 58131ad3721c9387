"""The channel under the real controller."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.hashing import LARGE, write_sparse
from support.project import until

from jobyard.channel.contact import CONTACT

ON_WORKERS = "--on", "workers", "-o", "listen=127.0.0.1"
SIMULATOR = Path(__file__).resolve().parents[2] / "bench/pilots_simulated.py"
# A kill can end a write at any page.
DIES_IN_A_WRITE = """
import os

def write(descriptor, data, usual=os.write):
    if b'"type":"orders"' in data and b'"job":"second"' in data:
        usual(descriptor, data[:-100])
        os.kill(os.getpid(), 9)
    return usual(descriptor, data)

os.write = write
"""


def test_sandboxed_workers_run_each_job_once_through_three_crashes(project, tmp_path):
    project.workflow(f"""
        wf.rule("part", output="parts/{{i}}",
                shell="echo {{wildcards.i}} | tee -a {project / "ran"} > {{output}}")
        wf.rule("all", input=expand("parts/{{i}}", i=range(400)), output="all", env={{"A": 1}},
                shell="until [ -e {project / "go"} ]; do sleep 0.02; done; cat {{input}} > all")
        wf.target("all")
    """)
    run = project.start(*ON_WORKERS)
    until((project / CONTACT).exists)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    shutil.copy(project / CONTACT, elsewhere)
    arguments = "-C", elsewhere, "--contact", "contact.json", "-j", 2
    workers = [project.start(*arguments, command="worker") for _ in range(2)]
    until(lambda: len(list(project.path.glob(".jobyard/allocations/*/0.inbox"))) == 2)
    for number in 50, 150, 250:
        until(lambda number=number: len(project.lines("ran")) >= number)
        run.kill()
        run = project.start(*ON_WORKERS)
    until(lambda: len(project.lines("ran")) >= 400)
    project.write("go")
    run.finish()
    assert project.lines("all") == sorted(project.lines("ran"), key=int) == [*map(str, range(400))]
    for worker in workers:
        worker.finish()


@pytest.mark.parametrize("is_sandboxed", [True, False])
def test_a_pilot_gives_back_the_orders_that_a_crash_has_torn(project, tmp_path, is_sandboxed):
    project.workflow("""
        wf.job("first", output="first", shell="touch first")
        wf.job("second", input="first", output="second", shell="touch second")
    """)
    project.write("torn.py", project.read("workflow.py") + DIES_IN_A_WRITE)
    run = project.start("torn.py", *ON_WORKERS)
    until((project / CONTACT).exists)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    shutil.copy(project / CONTACT, elsewhere)
    arguments = ["-C", elsewhere, "--contact", "contact.json"] * is_sandboxed
    worker = project.start(*arguments, command="worker")
    run.finish(expect=-signal.SIGKILL)
    assert "Its intact orders were kept" in project.run(*ON_WORKERS).text
    worker.finish()
    assert sorted(attempt["job"] for attempt in project.history()) == ["first", "second"]


def test_a_large_output_of_a_sandboxed_worker_is_known_by_its_contents(project, tmp_path):
    write_sparse(project / "reads")
    project.workflow("""
        wf.job("copy", input="reads", output="bam", shell="cp reads bam")
        wf.job("size", input="bam", output="size", shell="wc -c <bam >size")
    """)
    run = project.start(*ON_WORKERS)
    until((project / CONTACT).exists)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    shutil.copy(project / CONTACT, elsewhere)
    worker = project.start("-C", elsewhere, "--contact", "contact.json", command="worker")
    run.finish()
    worker.finish()
    (project / "bam").touch()
    assert "Nothing to do" in project.run().text and project.lines("size") == [str(LARGE)]


def test_the_simulated_pilots_of_the_benchmark_finish_a_run(project):
    project.workflow("""
        wf.rule("one", output="{i}.out", shell="false")
        wf.target(expand("{i}.out", i=range(200)))
    """)
    run = project.start(*ON_WORKERS)
    subprocess.run(
        [sys.executable, "-P", SIMULATOR, "10"], cwd=project.path, check=True, timeout=99
    )
    run.finish()
    assert project.json("status")["counts"]["done"] == 200


def test_a_local_run_and_its_worker_do_without_asyncio(project):
    project.workflow('wf.job("one", shell="true")')
    project.command = ["env", "PYTHONPROFILEIMPORTTIME=1", *project.command]
    imported = project.run().stderr
    imported += "".join(map(Path.read_text, project.path.glob(".jobyard/allocations/*/*.out")))
    assert "jobyard.control.run" in imported and "jobyard.worker.loop" in imported
    assert "asyncio" not in imported
