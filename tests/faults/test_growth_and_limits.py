"""The state folder stays small, and the limits of a process give no crash."""

import os
import shutil
import subprocess
import tempfile

import pytest
from support.project import JOBYARD, until
from support.users import as_user, shared_project


def under(project, shell):
    """Have each command run by these words of bash, which end with "$@" or hold it."""
    project.command = ["bash", "-c", shell, "bash", *JOBYARD]


def test_a_large_parameter_is_stored_once_and_only_while_a_job_has_it(project, yard):
    project.workflow("""
        import os, time
        @wf.rule("f", output="o/{i}", params={"items": b"x" * (1 << 20), "small": 7})
        def f(job):
            while os.path.exists("shut/f"):
                time.sleep(0.02)
            job.output[0].write_text(f"{len(job.params.items)} {job.params.small}")
        wf.target(expand("o/{i}", i=range(6)))
    """)
    yard.shut("f")
    run = project.start("-j", 2)
    yard.await_state(**{"f[i=0]": "running"})
    run.kill()
    project.jobyard("hold", "f[i=5]")  # a controller comes and goes
    assert len(os.listdir(yard.state / "values")) == 1
    project.jobyard("release", "f[i=5]")
    yard.open("f")
    project.run("-j", 2)
    assert {project.read(f"o/{i}") for i in range(6)} == {f"{1 << 20} 7"}
    assert sum(path.stat().st_size for path in yard.state.rglob("*")) < 1 << 20


def test_old_runs_are_packed_and_nothing_of_them_is_lost(project, yard):
    project.workflow("""
        import jobyard.control.packing as packing
        packing._KEPT, packing._WORTHWHILE = 1, 4
        n = wf.config["n"]
        wf.job("same", output=f"out/{n}", shell=f"echo start {n} >> ledger; touch {{output}}")
        wf.job(f"own{n}", shell=f"echo said {n}; test {n} != 2", env={"N": str(n)})
    """)
    for n in range(8):
        project.run("--set", f"n={n}", "-k", expect=int(n == 2))
    assert len(os.listdir(yard.state / "allocations")) < 4
    assert len(list(yard.state.glob("functions/*/variables.sh"))) < 8

    def memories():
        history = [(one["job"], one["exit_code"], one["node"]) for one in project.history()]
        return history, [project.jobyard("logs", f"own{n}").stdout for n in (0, 2, 4, 7)]

    history, logs = memories()
    assert len(history) == 16 and all(node for *_, node in history)
    assert logs == [f"said {n}\n" for n in (0, 2, 4, 7)]
    for path in yard.state.glob("state.db*"):
        path.unlink()
    assert memories() == (history, logs)
    for n in 0, 4:
        assert "Nothing to do" in project.run("--set", f"n={n}").text


def test_more_jobs_run_at_once_than_files_can_be_open(project):
    project.workflow("""
        wait = "until [ $(ls began | wc -l) = 40 ]; do sleep 0.5; done"
        wf.rule("a", output="began/{i}", shell="touch {output}; ulimit -Sn; " + wait)
        wf.target(expand("began/{i}", i=range(40)))
    """)
    under(project, 'ulimit -n 32; exec "$@"')
    project.run("-j", 40)
    assert len(project.history()) == 40
    assert project.jobyard("logs", "a[i=39]").stdout == "32\n"


@pytest.mark.parametrize(
    "fault, words",
    [("1 / 0", "ZeroDivisionError"), ("os.kill(os.getpid(), 11)", "Segmentation fault")],
)
def test_a_workers_crash_is_reported_as_such_and_not_repeated_for_long(project, yard, fault, words):
    project.write(
        "faulty/sitecustomize.py",
        "import os\n"
        "if 'JOBYARD_WORKER' in os.environ:\n"
        "    import jobyard.worker.outputs\n"
        f"    jobyard.worker.outputs.collect = lambda *_: {fault}\n",
    )
    project.env["PYTHONPATH"] = str(project / "faulty")
    yard.workflow("job('a')")
    text = project.run(expect=1).text
    assert f"crashed: {words}" in text and "node lost" not in text
    assert [one["cause"] for one in project.history()] == ["worker_crashed"] * 2
    del project.env["PYTHONPATH"]
    project.run()


def test_clean_deletes_a_partial_output_on_another_file_system(project):
    if not os.path.isdir("/dev/shm") or os.stat("/dev/shm").st_dev == project.path.stat().st_dev:
        pytest.skip("needs a second file system")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as other:
        (project / "scratch").symlink_to(other)
        project.write("scratch/mine.failed-20200101-000000")
        project.workflow(f"""
            wf.job("a", output=["scratch/a", "{other}/b"], shell="touch {{output}}; false")
        """)
        assert "partial outputs are in scratch/a.failed-" in project.run(expect=1).text
        project.path = shutil.move(project.path, project.path.with_name("moved"))
        project.jobyard("clean")
        assert os.listdir(other) == ["mine.failed-20200101-000000"]


def test_closed_streams_are_no_error_and_a_closed_pipe_gives_141(project):
    project.workflow("wf.job('a', output='a', shell='touch a')")
    under(project, 'exec "$@" <&- >&- 2>&-')
    project.run()
    assert (project / "a").exists()
    reading, writing = os.pipe()
    os.close(reading)
    for words in ["history"], ["--help"]:
        streams = {"stdout": writing, "stderr": subprocess.PIPE}
        ended = subprocess.run([*JOBYARD, *words], cwd=project.path, env=project.env, **streams)
        assert (ended.returncode, ended.stderr) == (141, b"")
    os.close(writing)


@pytest.mark.parametrize("most", [1, 2, 3])
def test_a_low_limit_on_processes_is_explained(most):
    with shared_project() as project:
        project.workflow("wf.job('a', output='a', shell='touch a')")
        user = as_user(project, 64110 + most)
        usual, user.command = user.command, ["prlimit", f"--nproc={most}", *user.prefix, *JOBYARD]
        reply = user.run(expect=None)
        assert reply.status in (1, 2) and "ulimit -u" in reply.text
        until(lambda: not project.processes())
        user.command = usual
        user.run()
