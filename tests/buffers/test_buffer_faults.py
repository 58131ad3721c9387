"""Buffers under crashes, a full disk, and two runs that want more than there is."""

import contextlib
import os
import shutil
import subprocess
import time
from collections import Counter

import pytest
from support.faults import Injected
from support.pools import COPY, Pool, gate, gate_for
from support.project import Project, until

from jobyard.model.pool_ledger import Entry, Owner
from jobyard.pools.folder import Folder

IN_EACH_STATE = {
    "down": "teardown",
    "out": "staging_out",
    "runs": "running",
    "staged": "staged_in",
    "in": "staging_in",
    "waits": "pending",
}


@pytest.mark.parametrize("victims", ["controller", "workers", "both"])
@pytest.mark.parametrize("node_local", [False, True])
def test_a_kill_in_each_state_leaks_nothing_and_reruns_no_finished_command(
    project, node_local, victims
):
    expected = {job: at for job, at in IN_EACH_STATE.items() if job != "staged" or not node_local}
    commands = {
        "start_stage_in": f"{gate_for('in')}; {COPY}",
        "start_stage_out": f'echo half > "$JOBYARD_DESTINATION"; {gate_for("out")}; {COPY}',
        "destroy": gate_for("down"),
    }
    pool = Pool(project, capacity=f"{len(expected) - 1}M", node_local=node_local, commands=commands)
    project.write("source", "data\n")
    project.write("own", "data\n")  # on a node, the others share their copy
    project.workflow(f"""
        wf.job("parent", shell="until [ -e at-runs -a -e at-in -a -e at-out -a -e at-down ]; "
                               "do sleep 0.05; done", priority=9)
        for place, name in enumerate({list(expected)}):
            wait = "{gate("runs")}; " * (name == "runs")
            wf.job(name, input="own" if name == "in" else "source", output=f"made/{{name}}",
                   scratch="1M", priority=-place,
                   after="parent" if name == "waits" else None,
                   cores=5 if name == "staged" else 1,
                   shell=wait + f"cp {{{{input}}}} {{{{output}}}}; echo {{name}} >> finished")
    """)
    run = project.start("-j", 5)
    until(lambda: pool.states() == expected | ({"source": "staged_in"} if node_local else {}))
    if victims != "workers":
        run.kill()
    if victims != "controller":
        for worker in project.workers():
            worker.kill()
    assert not (project / "made/out").exists()
    project.write("go")
    if victims == "controller":  # the copies go on
        until((project / "made/out").exists)
    run.finish() if victims == "workers" else project.run("-j", 5)
    finished = Counter(project.lines("finished"))
    assert finished.pop("runs") <= (1 if victims == "controller" else 2)
    assert finished == Counter(expected.keys() - {"runs"})
    made = {path.name: path.read_text() for path in (project / "made").iterdir()}
    assert made == dict.fromkeys(expected, "data\n")
    until(pool.is_empty)


@pytest.mark.parametrize("node_local", [False, True])
def test_a_copy_back_to_a_full_disk_is_all_that_is_repeated(project, node_local):
    """The disk is a real one, of 1 MiB, in a mount namespace that the run has to itself."""
    alone = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*alone, "true"]).returncode:
        assert not os.environ.get("JOBYARD_TEST_ALL"), "no mount namespace can be made"
        pytest.skip("no mount namespace can be made")
    pool = Pool(project, node_local=node_local)
    project.workflow("""
        wf.job("make", output=["disk/a", "disk/b"], scratch="1M", shell=
               "echo ran >> ran; head -c 300K /dev/urandom | tee {output} | cksum > sum")
        wf.job("read", input="disk/b", output="read", shell="cksum < {input} > {output}")
    """)
    plain = project.command
    mount = "mkdir disk; mount -t tmpfs -o size=1M none disk; head -c 600K /dev/zero > disk/filler"
    project.command = [*alone, "sh", "-ec", f'{mount}; exec "$@"', "sh", *plain]
    run = project.start("--wait")
    project.command, disk = plain, f"/proc/{run.pid}/root{project.path}/disk"
    until(lambda: "Only held jobs remain" in run.text)
    jobs = project.jobs()
    assert jobs["make"]["cause"] == "stage_out" and "No space left" in jobs["make"]["reason"]
    assert os.listdir(disk) == ["filler"] and jobs["read"]["state"] == "waiting"
    assert pool.states() == {"make": "stage_out_failed"}
    os.unlink(f"{disk}/filler")
    project.jobyard("release", "make")
    run.finish()
    assert project.lines("ran") == ["ran"] and project.read("read") == project.read("sum")
    until(pool.is_empty)


def bytes_in(folder):
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names if "/data" in parent[len(str(folder)) :] else ():
            with contextlib.suppress(OSError):
                total += os.path.getsize(f"{parent}/{name}")
    return total


def test_two_runs_that_want_ten_times_the_pool_never_overfill_it(project, tmp_path):
    (tmp_path / "other").mkdir()
    capacity, path = 20 * 80 << 10, tmp_path / "pool"
    with contextlib.closing(Project(tmp_path / "other")) as other:
        for one in project, other:
            pool = Pool(one, path, capacity=capacity, granularity="8K", ahead=20)
            for size in 32, 128:
                one.write(f"in{size}", "x" * ((size << 10) - 1))
            one.workflow("""
                for n in range(100):
                    size = 128 if n % 2 else 32
                    wf.job(f"j{n}", input=f"in{size}", output=f"out/{n}", scratch=f"{size}K",
                           shell="echo > {output}; until [ -e go ]; do sleep 0.05; done")
            """)
        runs = [one.start("-j", 2) for one in (project, other)]
        until(lambda: bytes_in(path) > capacity * 0.85 and "pending" in pool.states().values())
        peak = bytes_in(path)
        project.write("go")
        other.write("go")
        while any(run.process.poll() is None for run in runs):
            # A walk takes time, and may count a buffer that goes and then its successor.
            peak = max(peak, min(bytes_in(path), bytes_in(path)))
            time.sleep(0.02)
        for run, one in zip(runs, (project, other), strict=True):
            run.finish()
            assert len(os.listdir(one / "out")) == 100
    assert capacity / 2 < peak <= capacity and pool.is_empty()


def test_a_buffer_is_made_though_its_mkdir_reports_failure(project):
    pool = Pool(project, project.path.parent / "pool.jobyard")  # a name that the fault applies to
    (injected := Injected(project)).start("lost-replies")
    project.workflow("wf.job('a', output='a', scratch='1M', shell='echo made > {output}')")
    project.run()
    assert project.read("a") == "made\n" and "mkdir" in injected.failures
    until(pool.is_empty)


@pytest.mark.parametrize("kind", ["full", "open to others", "link"])
def test_a_folder_that_was_there_before_is_not_taken_for_a_new_buffer(tmp_path, kind):
    (there := tmp_path / "persistent-a").mkdir(0o700)
    if kind == "full":
        (there / "file").touch()
    elif kind == "link":
        there.symlink_to(there.rename(tmp_path / "elsewhere"))
    else:
        there.chmod(0o777)
    with pytest.raises(FileExistsError):
        Folder(str(tmp_path), there.name).make(Entry(there.name, 0, Owner("")), private=True)


@pytest.mark.parametrize("node_local", [False, True])
def test_a_stage_out_keeps_the_users_files_and_replaces_its_own(project, node_local):
    Pool(project, node_local=node_local)
    for name in "mine", "folder/a", "folder/same":
        project.write(name, "precious\n")
    project.workflow("""
        wf.job("p", scratch="1M", stage_out={"a": "mine", "d": "folder"},
               shell="echo >>tries; mkdir {scratch}/d; echo precious >{scratch}/d/same; "
                     "wc -l <tries | tee {scratch}/a {scratch}/d/a; exit 1")
    """)

    def kept():
        return sorted(path.read_text() for path in project.path.glob("**/*.kept-*"))

    assert "mine.kept-" in project.run(expect=1).text + project.jobyard("logs", "p").text
    project.run(expect=1)
    assert kept() == ["precious\n"] * 2 and int(project.read("folder/a")) == 2
    project.write("mine", "edited\n")
    project.run(expect=1)
    assert kept() == ["edited\n", "precious\n", "precious\n"] and int(project.read("mine")) == 3
