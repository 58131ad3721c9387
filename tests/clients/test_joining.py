"""Several runs in one folder."""

import signal

import pytest
from support.project import until


def test_a_second_run_has_its_own_jobs_progress_and_exit_status(project, gates):
    gates.workflow("a.py", "job('a1'); job('a2', 'a1')")
    gates.workflow("b.py", "job('b1'); job('b2', 'b1'); job('b3', 'b2')")
    first = gates.start("a.py", "-j2", running=["a1"])
    gates.open("b1", "b2")
    project.write("b2.fail")
    text = project.run("b.py", expect=1).text
    assert "3 to run" in text and "FAILED b2: exit code 3" in text and "a1" not in text
    assert project.states() == {
        "a1": "running",
        "a2": "waiting",
        "b1": "done",
        "b2": "failed",
        "b3": "waiting",
    }
    (project / "b2.fail").unlink()
    gates.open("b3")
    assert "Ran 2 jobs" in project.run("b.py").text
    assert "Nothing to do" in project.run("b.py").text
    gates.open("a1", "a2")
    assert "Ran 2 jobs" in first.finish() and "b2" not in first.text
    assert gates.starts == ["a1", "a2", "b1", "b2", "b2", "b3"]
    assert "Nothing to do" in project.run("b.py").text


def test_runs_share_the_cores_fairly_and_each_keeps_to_its_own_limit(project, gates):
    gates.workflow("a.py", "for i in range(4): job(f'a{i}')")
    gates.workflow("b.py", "for i in range(40): job(f'b{i}')")
    first = gates.start("a.py", "-j1", running=["a0"])
    second = gates.start("b.py", "-j32", running=[f"b{i}" for i in range(31)])
    gates.open("a0")
    gates.await_starts("a1")  # although the second run has jobs that have waited for as long
    gates.open(*(f"b{i}" for i in range(40)))
    second.finish()
    assert [name for name in gates.starts if name[0] == "a"] == ["a0", "a1"]
    gates.open("a1", "a2", "a3")
    first.finish()
    assert gates.most_at_once == 32


@pytest.mark.parametrize("leaves", ["first", "second"])
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_common_job_runs_once_and_outlives_either_run(project, gates, leaves, how):
    common = "job('index'); job('sorted', 'index')\n"
    gates.workflow("a.py", common + "job('a', 'sorted'); job('first')")
    gates.workflow("b.py", common + "job('b', 'sorted'); job('second')")
    runs = {"first": gates.start("a.py", "-j4", running=["index", "first"])}
    runs["second"] = gates.start("b.py", "-j4", running=["second"])
    runs[leaves].signal(how)
    runs.pop(leaves).process.wait(60)
    gates.await_states(index="running", **{leaves: "running" if how == 9 else "cancelled"})
    gates.open("index", "sorted", "a", "b", "first", "second")
    [(stays, run)] = runs.items()
    assert "Ran 4 jobs" in run.finish()
    assert gates.starts == sorted(["index", "sorted", "first", "second", "ab"[stays == "second"]])


def test_a_failure_halts_only_the_runs_that_need_the_job(project, gates):
    gates.workflow("a.py", "job('bad'); job('slow'); job('x'); job('y', 'x'); job('a', 'x')")
    gates.workflow("b.py", "job('x'); job('y', 'x')")
    gates.workflow("c.py", "job('bad')")
    first = gates.start("a.py", "-j3", running=["bad", "slow", "x"])
    second, third = gates.start("b.py"), gates.start("c.py")
    project.write("bad.fail")
    gates.open("bad")
    assert "FAILED bad" in third.finish(1)
    gates.open("x", "y")
    assert "Ran 2 jobs" in second.finish()
    gates.open("slow")
    first.finish(1)
    assert gates.starts == ["bad", "slow", "x", "y"]


def test_two_jobs_that_would_write_one_file_differently_are_refused(project, gates):
    gates.workflow("a.py", "job('slow'); job('out', 'slow')")
    project.workflow("wf.job('other', output='out', shell='echo 2 > out')", "b.py")
    project.workflow("wf.job('reader', input='slow', output='r', shell='cp slow r')", "c.py")
    first = gates.start("a.py", running=["slow"])
    text = project.run("b.py", expect=2).text
    assert "other and out of run 1 (`jobyard run a.py`) would write out in different ways" in text
    assert "until run 1 has ended" in text
    project.write("slow", "half")
    assert "reader reads slow, which slow of run 1" in project.run("c.py", expect=2).text
    gates.open("slow", "out")
    first.finish()
    assert project.read("out") == "out\n" and not (project / "r").exists()


def test_another_runs_file_is_known_through_links_and_folders(project, gates):
    gates.workflow("a.py", "wf.job('a', output='d/f', shell='echo half > d/f; gate a d/f')")
    (project / "link").symlink_to("d")
    gates.start("a.py", "-j4", running=["a"])
    for files, error in [
        ("input='link/f', output='o'", "has yet to make"),
        ("input='d', output='o'", "has yet to make"),
        ("output='link/f'", "in different ways"),
        ("output=directory('d')", "in different ways"),
    ]:
        project.workflow(f"wf.job('b', {files}, shell='touch {{output}}')", "b.py")
        assert error in project.run("b.py", expect=2).text
    project.write("b.py", project.read("a.py") + "\nwf.job('b', input='d', shell='cp link/f o')")
    second = gates.start("b.py")
    gates.open("a")
    second.finish()
    assert project.read("o") == "a\n"


def test_a_common_job_is_cancelled_by_the_last_run_to_give_it_up(project, gates):
    gates.workflow("a.py", "job('a')")
    gates.workflow("b.py", "job('b')")
    gates.start("a.py", "-j4", running=["a"])
    second, third = gates.start("b.py", running=["b"]), gates.start("b.py")
    for run in third, second:
        run.signal(signal.SIGINT)
        run.finish(130, seconds=30)
    gates.await_states(a="running", b="cancelled")


def test_the_processes_of_a_submit_file_that_joins_keep_their_own_policies(project, gates):
    gates.workflow("a.py", "job('a')")
    gates.start("a.py", "-j4", running=["a"])
    project.write("try.sh", '#!/bin/sh\necho >> "tries$1"; exit 1\n')
    (project / "try.sh").chmod(0o755)
    lines = "executable = try.sh", "arguments = $(Process)", "max_retries = $(Process)", "queue 2"
    project.write("job.sub", "\n".join(lines))
    project.run("job.sub", "--keep-going", expect=1)
    assert [len(project.lines(f"tries{n}")) for n in "01"] == [1, 2]


def test_wait_counts_a_failed_run_whose_ids_were_taken_and_no_refused_one(project, gates):
    project.workflow("wf = Workflow(config={'lr': 1})" + SWEEP)
    project.workflow("wf.job('old', output='old', shell='touch old')", "asks.py")
    project.write("old")
    first = gates.start("-j4", running=["train1"])
    second = gates.start("--set", "lr=2", running=["train2"])
    project.run("asks.py", expect=2)
    assert "old" not in project.states()
    project.write("train1.fail")
    gates.open("train1", "train3")
    first.finish(1)
    project.run("--set", "lr=3")
    waiting = project.start(command="wait")
    until(lambda: gates.controller)
    (project / "train1.fail").unlink()
    gates.open("train2")
    second.finish()
    assert "Run 1 (`jobyard run -j4`) has exited with 1" in waiting.finish(1)
    project.run()
    project.jobyard("wait")


@pytest.mark.parametrize("reader", ["is the controller", "has joined"])
def test_no_job_reads_a_file_that_another_run_is_making_again(project, gates, reader):
    gates.workflow("other.py", "job('other')")
    gates.workflow(
        "workflow.py",
        """
        job('a')
        wf.job('x', output='x', shell='echo half > x; gate x; echo $$ > x')
        wf.job('y', input=['x', 'a'], output='y', shell='cp x y')
        """,
    )
    if reader == "has joined":
        gates.start("other.py", "-j4", running=["other"])
    gates.open("x")
    first = gates.start("-j4", running=["a"])
    gates.await_states(x="done")
    (project / "x.go").unlink()
    second = gates.start("x", "--force", "x")
    until(lambda: gates.starts.count("x") == 2)
    gates.open("a")
    until(lambda: project.jobs()["y"]["reason"] == "it comes after x", 20)
    gates.open("x")
    first.finish(), second.finish()
    assert project.read("y") == project.read("x") != "half\n"


SWEEP = """
lr = wf.config["lr"]
wf.job("train", output=f"{lr}/model", shell=f"gate train{lr} {{output}}")
wf.job("plot", input=f"{lr}/model", output=f"{lr}/plot", shell="cp {input} {output}")
"""


@pytest.mark.parametrize("first_lives", [True, False])
def test_two_configurations_with_the_same_ids_run_side_by_side(project, gates, first_lives):
    project.workflow("wf = Workflow(config={'lr': 1})" + SWEEP)
    first = gates.start("-j4", running=["train1"])
    if not first_lives:
        first.kill()
    second = gates.start("--set", "lr=2", "-j4", running=["train2"])
    if not first_lives:  # the first again, after both have been killed
        second.kill()
        first, second = gates.start("-j4"), gates.start("--set", "lr=2", "-j4")
    gates.open("train2")
    second.finish()
    gates.open("train1")
    first.finish()
    assert gates.starts == ["train1", "train2"]
    for lr in "2121":
        assert "Nothing to do" in project.run("--set", f"lr={lr}").text
        assert project.read(f"{lr}/plot") == f"train{lr}\n"


def test_a_job_of_another_configuration_is_never_stopped_unasked(project, gates):
    project.workflow("""
        wf = Workflow(config={"n": 1})
        wf.job("fit", output="out", shell=f"gate fit{wf.config['n']} out")
    """)
    gates.start(running=["fit1"]).kill()
    text = project.run("--set", "n=2", expect=2).text
    assert "fit of run 1 (`jobyard run`) is still out" in text and "jobyard cancel 'fit'" in text
    gates.await_states(fit="running")
    project.jobyard("cancel", "fit")
    gates.open("fit2")
    project.run("--set", "n=2")
    assert project.read("out") == "fit2\n"


def test_a_script_with_other_arguments_is_another_job(project, gates):
    project.write("train.sh", '#!/bin/bash\n#SBATCH --time=5\ngate "$1"\n')
    first = gates.start("train.sh", "-j2", "--", "one", running=["one"])
    second = gates.start("train.sh", "-j2", "--", "two", running=["two"])
    gates.open("one")
    first.finish()
    gates.open("two")
    second.finish()
    assert gates.starts == ["one", "two"]


def test_each_run_gives_its_jobs_its_own_variables_and_none_is_stored(project, gates):
    gates.workflow("a.py", "job('slow')")
    project.workflow(
        """
        import os
        wf.job("shell", output="s", shell="printenv > s")

        @wf.rule("function", output="f")
        def function(job):
            job.output[0].write_text(repr(sorted(os.environ.items())))
        wf.target("f")
        """,
        "b.py",
    )
    base = dict(project.env)
    project.env = base | {"OF_FIRST": "1"}
    first = gates.start("a.py", "-j2", running=["slow"])
    project.env = base | {"OF_SECOND": "it's a\nsecret-value"}
    project.run("b.py")
    for text in project.read("s"), project.read("f"):
        assert "secret-value" in text and "OF_FIRST" not in text
    gates.open("slow")
    first.finish()
    stored = [path for path in (project / ".jobyard").rglob("*") if path.is_file()]
    assert not [path for path in stored if b"secret-value" in path.read_bytes()]


def test_a_joined_run_retries_is_held_and_is_released_with_other_resources(project, gates):
    gates.workflow("a.py", "job('slow')")
    project.workflow(
        """
        wf.job("flaky", output="o", retries=1, on_failure="hold",
               shell="echo {attempt} {cores} >> tries; [ {cores} = 2 ] && touch o")
        """,
        "b.py",
    )
    gates.start("a.py", "-j4", running=["slow"])
    second = gates.start("b.py", "-j4", "--wait")
    gates.await_states(flaky="held")
    project.jobyard("release", "flaky", "--cores", "2")
    assert "retrying flaky" in second.finish()
    assert project.lines("tries") == ["1 1", "2 1", "3 2"]
    assert {one["run"] for one in project.history("flaky")} == {2}


def test_a_temporary_file_stays_until_every_run_is_done_with_it(project, gates):
    common = "wf.job('t', output=temp('t'), shell='gate t t')\n"
    reader = "wf.job('{0}', input='t', output='{0}', shell='gate {0} && cp t {0}')\n"
    gates.workflow("a.py", common + reader.format("a") + "job('slow')")
    gates.workflow("b.py", common + reader.format("b"))
    gates.workflow("c.py", common + reader.format("c"))
    first = gates.start("a.py", "-j8", running=["t"])
    second, third = gates.start("b.py"), gates.start("c.py")
    gates.open("t", "a", "b")
    second.finish()
    gates.await_states(a="done")
    assert (project / "t").exists()
    gates.open("c")
    third.finish()
    until(lambda: not (project / "t").exists())
    gates.open("slow")
    first.finish()
    assert gates.starts == ["a", "b", "c", "slow", "t"]


GROWING = """
@wf.rule("split", output=directory("parts"), decides=True)
def split(job):
    job.output[0].mkdir()
    for name in "xy":
        (job.output[0] / name).write_text(name)

wf.rule("upper", input="parts/{p}", output=temp("up/{p}"), shell="gate {wildcards.p} {output}")
wf.rule("gather", output="all", shell="cat {input} > all",
        input=lambda _: sorted(f"up/{p.name}" for p in wf.outputs_of("split")[0].iterdir()))
wf.target("all")
"""


def test_a_run_that_has_joined_grows_asks_and_calls_its_hooks(project, gates):
    gates.workflow("a.py", "job('slow')")
    project.workflow(GROWING, "b.py")
    project.workflow("wf.job('old', output='old', shell='echo new > old')", "c.py")
    project.write("old", "old\n")
    project.write("jobyard.toml", '[hooks]\nsuccess = "echo x >> hooked"\n')
    gates.start("a.py", "-j4", running=["slow"])
    gates.open("x", "y")
    project.run("b.py", "--events", "log.jsonl")
    assert project.read("all") == "x\ny\n" and not list((project / "up").iterdir())
    assert project.lines("hooked") == ["x"] and project.read("log.jsonl").count('"done"') >= 4
    assert "Nothing to do" in project.run("b.py").text
    assert "old has no record" in project.run("c.py", expect=2).text
    project.run("c.py", "--keep")
    assert "Nothing to do" in project.run("c.py").text and project.read("old") == "old\n"


def test_the_same_growing_workflow_twice_runs_each_job_once(project, gates):
    project.workflow(GROWING)
    first = gates.start("-j1", running=["x"])
    second = gates.start("-j1")
    gates.open("x", "y")
    first.finish(), second.finish()
    assert gates.starts == ["x", "y"] and len(project.history()) == 4


def test_a_joined_run_outlives_one_controller_after_another(project, gates):
    gates.workflow("a.py", "job('a')")
    gates.workflow("b.py", "job('b1'); job('b2', 'b1'); job('b3', 'b2')")
    first = gates.start("a.py", "-j2", running=["a"])
    second = gates.start("b.py", running=["b1"])
    gates.open("a")
    first.finish()
    gates.open("b1")
    gates.await_starts("b2")
    gates.kill_controller()
    gates.open("b2", "b3")
    assert "Ran 3 jobs" in second.finish()
    assert gates.starts == ["a", "b1", "b2", "b3"]
    until(lambda: not gates.controller)
    assert not list((project / ".jobyard/queue").glob("*.*"))


def test_a_run_that_needs_its_own_controller_waits_only_for_another_run(project, gates):
    gates.workflow("a.py", "job('a')")
    gates.workflow("b.py", "job('b1', group='g'); job('b2', 'b1', group='g')")
    first = gates.start("a.py", "-j2", running=["a"])
    project.jobyard("submit", "gate", "submitted")
    second = project.start("b.py", "-j2")
    until(lambda: "Waiting for a turn" in second.text and "uses groups" in second.text)
    gates.open("a", "b1", "b2")
    first.finish(), second.finish()
    gates.open("submitted")
    project.jobyard("wait")
    assert gates.starts == ["a", "b1", "b2", "submitted"]


# Holds a run between the controller's answer about its jobs and its look at their files.
SLOW_TO_LOOK = """
import os, time
from jobyard.plan.staleness import Assessor

def assess(self, jobs, usual=Assessor.assess):
    open("admitted", "w").close()
    while not os.path.exists("look"):
        time.sleep(0.02)
    return usual(self, jobs)

Assessor.assess = assess
"""


@pytest.mark.parametrize("earlier", ["none", "none, with --keep", "a result"])
def test_a_job_that_starts_while_a_joining_run_plans_is_awaited(project, gates, earlier):
    common = "wf.job('made', output='made', shell='echo half >made; gate made; echo whole >made')\n"
    gates.workflow("a.py", common + "job('first', priority=1)")
    reader = "wf.job('copy', input='made', output='copy', shell='cp made copy')\n"
    gates.workflow("b.py", common + reader + SLOW_TO_LOOK)
    if earlier == "a result":
        gates.open("made")
        project.run("a.py", "made")
        for name in "made", "made.go", "events":
            (project / name).unlink()
    first = gates.start("a.py", "-j1", running=["first"])
    second = project.start("b.py", "-j1", *["--keep"] * ("--keep" in earlier))
    until((project / "admitted").exists)
    gates.open("first")
    gates.await_starts("made")
    project.write("look")
    until(lambda: "to run" in second.text or second.process.poll() is not None)
    gates.open("made")
    first.finish()
    assert "2 to run" in (text := second.finish()) and "Keeping" not in text
    assert project.lines("copy") == ["whole"] and gates.starts == ["first", "made"]
