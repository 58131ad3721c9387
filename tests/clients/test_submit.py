"""`jobyard submit` and `jobyard wait`."""

import contextlib
import signal

import pytest
from support.project import until

from jobyard.model.records import JobRecord
from jobyard.store.store import Store


def submit(project, *words):
    return project.jobyard("submit", *words).stdout.strip()


def test_a_job_runs_with_no_one_there_and_the_controller_leaves(project, gates):
    name = submit(project, "--", "sh", "-c", 'gate a && echo "$0"', "it's $HOME; *")
    gates.await_starts("a")
    gates.open("a")
    assert project.jobyard("wait", name).stdout == "1 job done.\n"
    assert project.jobyard("logs", name).stdout == "it's $HOME; *\n"
    until(lambda: not gates.controller and not project.processes())
    assert not list((project / ".jobyard/queue").glob("*.*"))


def test_each_gives_every_combination(project):
    project.write("names", "\ufeffa b\r\n\r\n$x\r\n")
    each = "--each", "n=08..10", "--each", "s=@names", "--each", "r=0.1..0.2..0.1,z"
    name = submit(project, *each, "--output", "o/{n}{s}{r}", "echo {s} {cores} > {output}")
    assert project.jobyard("wait", name).stdout == "18 jobs done.\n"
    assert project.read("o/09$x0.2") == "$x 1\n" and project.read("o/10a bz") == "a b 1\n"
    assert f"{name}[n=08,s=a b,r=0.1]" in project.states()


def test_jobs_wait_for_those_they_come_after_or_read_from_through_a_crash(project, gates):
    gates.workflow("workflow.py", "job('made')")
    run = gates.start("-j8", running=["made"])
    first = submit(project, "--each", "n=1,2", "gate", "first{n}")
    submit(project, "--after", first, "gate", "after")
    submit(project, "-i", "made", "--output", "copy", "gate reader && cp made copy")
    gates.await_starts("first1", "first2")
    gates.open("after", "reader", "first1")
    run.kill()
    waiting = project.start(command="wait")
    gates.await_states(**{f"{first}[n=1]": "done"})
    gates.kill_controller()
    assert gates.starts == ["first1", "first2", "made"]
    gates.open("first2", "made")
    waiting.finish()
    assert gates.starts == ["after", "first1", "first2", "made", "reader"]
    assert project.read("copy") == "made\n"


def test_a_failure_is_retried_shown_and_cancels_what_comes_after(project):
    bad = submit(project, "--retries", "1", "echo why; exit 7")
    later = submit(project, "--after", bad, "touch", "never")
    good = submit(project, "true")
    text = project.jobyard("wait", expect=1).text
    assert (
        f"FAILED {bad}: exit code 7" in text and "| why" in text and f"Cancelled: {later}" in text
    )
    assert len(project.history(bad)) == 2 and not (project / "never").exists()
    project.jobyard("wait", good)
    project.jobyard("wait", expect=1)
    submit(project, "true")
    assert project.jobyard("wait").stdout == "1 job done.\n"


def test_wait_reports_the_failure_of_a_job_that_it_last_saw_held(project, gates):
    name = submit(project, "gate a; exit 3")
    gates.await_starts("a")
    project.jobyard("hold", name)
    project.jobyard("wait", expect=1)
    gates.open("a")
    project.jobyard("release", name)
    submit(project, "true")
    assert f"FAILED {name}" in project.jobyard("wait", expect=1).text


def test_a_held_job_outlasts_its_controller_and_release_starts_another(project, gates):
    name = submit(project, "-j2", "gate a; echo {cores} > cores")
    gates.await_starts("a")
    project.jobyard("hold", name)
    assert f"HELD {name}" in project.jobyard("wait", expect=1).text
    until(lambda: not gates.controller)
    gates.open("a")
    assert "jobyard run" not in project.jobyard("release", name, "--cores", "2").text
    until(lambda: project.lines("cores") == ["2"])
    project.jobyard("wait")


def test_a_second_submission_replaces_an_output_but_not_one_that_is_being_written(project, gates):
    first = submit(project, "--output", "out", "gate", "a", "out")
    text = project.jobyard("submit", "--output", "out", "echo 2 > out", expect=2).text
    assert f"and {first} of run 1" in text and "would write out in different ways" in text
    gates.open("a")
    project.jobyard("wait")
    submit(project, "--output", "out", "echo 3 > out")
    project.jobyard("wait")
    assert [path.name for path in project.path.glob("out*")] == ["out"]
    assert project.read("out") == "3\n"


def test_a_job_has_the_variables_of_its_own_submission(project, gates):
    base = dict(project.env)
    project.env = base | {"LR": "1"}
    submit(project, "-j1", "gate a; echo ${LR-none} > 1")
    project.env = base
    submit(project, "-j1", "echo ${LR-none} > 2")
    project.env = base | {"LR": "3"}
    submit(project, "-j1", "echo ${LR-none} > 3")
    gates.kill_controller()
    gates.open("a")
    project.jobyard("wait")
    assert [project.read(name) for name in "123"] == ["1\n", "none\n", "3\n"]


def test_submissions_at_the_same_moment_get_their_own_ids(project):
    started = [project.start(f"echo {i} >> all", command="submit") for i in range(8)]
    assert len({one.finish().strip() for one in started}) == 8
    project.jobyard("wait")
    assert sorted(project.lines("all")) == list("01234567")


def test_a_folder_is_replaced_only_if_it_is_given_as_one(project):
    project.write("old/precious")
    assert "write old/" in project.jobyard("submit", "--output", "old", "true", expect=2).text
    submit(project, "--output", "new/", "mkdir -p new; touch new/f")
    project.jobyard("wait")
    assert (project / "old/precious").exists() and (project / "new/f").exists()


def test_a_file_is_known_through_links_and_folders(project, gates):
    (project / "link").symlink_to("d")
    submit(project, "-j4", "--output", "d/f", "echo half > d/f; gate a d/f")
    gates.await_starts("a")
    submit(project, "-j4", "-i", "link/f", "cp link/f 1")
    submit(project, "-j4", "-i", "d", "cp d/f 2")
    for output in "link/f", "d/":
        text = project.jobyard("submit", "--output", output, "true", expect=2).text
        assert "in different ways" in text
    gates.open("a")
    project.jobyard("wait")
    assert project.read("1") == project.read("2") == "a\n"


def test_a_sweep_after_a_sweep_waits_for_all_of_it_and_stores_that_once(project, gates):
    first = submit(project, "-j2", "--each", "n=1..30", "[ {n} != 1 ] || gate a")
    second = submit(project, "-j2", "--each", "n=1..3", "--after", first, "test -e a.go")
    gates.await_states(**{f"{first}[n=30]": "done"})
    gates.kill_controller()
    waiting = project.start(command="wait")
    until(lambda: f"after {first}[n=1]" in project.jobs()[f"{second}[n=3]"]["reason"])
    gates.open("a")
    waiting.finish()
    until(lambda: not gates.controller)
    with contextlib.chdir(project.path), Store.snapshot() as store:
        records = store.read("jobs", JobRecord)
        assert sum(len(one.parents + one.common_parents) for one in records) < 3 * 30


def test_a_run_waits_for_a_source_that_a_submitted_job_is_writing(project, gates):
    project.write("source", "old\n")
    copy = "wf.job('y', input=['source', 'a'], output='y', shell='cp source y')"
    gates.workflow("workflow.py", f"job('a'); {copy}")
    run = gates.start("-j4", running=["a"])
    name = submit(project, "--output", "source", "echo half > source; gate new source")
    gates.await_starts("new")
    gates.open("a")
    until(lambda: project.jobs()["y"]["reason"] == f"it comes after {name}", 20)
    gates.open("new")
    run.finish()
    assert project.read("y") == "new\n"


def test_a_temporary_file_stays_for_a_submitted_job_that_reads_it(project, gates):
    maker = "wf.job('t', output=temp('t'), shell='gate t t')"
    gates.workflow("workflow.py", f"{maker}; job('y', 't'); job('z', 'y')")
    run = gates.start("-j4", running=["t"])
    name = submit(project, "-i", "t", "gate s; cp t copy")
    gates.open("t", "y")
    gates.await_starts("z")
    gates.open("s")
    project.jobyard("wait", name)
    until(lambda: not (project / "t").exists())
    gates.open("z")
    run.finish()


def test_fewer_cores_leave_room_for_a_job_that_is_queued(project, gates):
    submit(project, "-j2", "--cores", "2", "--each", "n=1,2", "gate", "a")
    submit(project, "-j1", "true")
    gates.open("a")
    project.jobyard("wait")


def test_the_settings_are_those_of_the_moment_and_a_mistake_in_them_harms_no_run(project, gates):
    gates.workflow("workflow.py", "job('a')")
    run = gates.start("-j2", running=["a"])
    project.write("jobyard.toml", "[policy]\nretrys = 1\n")
    assert "jobyard.toml:2" in project.jobyard("submit", "touch never", expect=2).text
    for retries in 0, 1:
        project.write("jobyard.toml", f"[policy]\nretries = {retries}\n")
        project.jobyard("wait", submit(project, "[ {attempt} = 2 ]"), expect=1 - retries)
    gates.open("a")
    run.finish()
    assert not (project / "never").exists()


def test_wait_is_not_held_up_by_what_cannot_bear_on_its_jobs(project, gates):
    gates.workflow("a.py", "job('a')")
    gates.workflow("b.py", "job('b1'); job('b2', 'b1')")
    gates.workflow("c.py", "job('c1', group='g'); job('c2', 'c1', group='g')")
    gates.start("a.py", "-j4", running=["a"])
    project.write("b1.fail")
    gates.open("b1")
    project.run("b.py", expect=1)
    assert "Waiting: b2" in project.jobyard("wait", "b2", expect=1, seconds=30).text
    project.jobyard("hold", held := submit(project, "gate held"))
    project.jobyard("wait", submit(project, "--after", held, "true"), expect=1, seconds=30)
    queued = project.start("c.py")
    until(lambda: "Waiting for a turn" in queued.text)
    project.jobyard("wait", submit(project, "true"), seconds=30)


@pytest.mark.parametrize(
    "words, error",
    [
        ("--each n true", "it is not NAME=VALUES"),
        ("--each n=1,,2 true", "a value is missing"),
        ("--each n=1,1 true", "'1' comes twice"),
        ("--each n=0.1..0.5 true", "has no step"),
        ("--each n=1..999999999999 true", "one submission can have 1,000,000"),
        ("--each n=@absent true", "absent"),
        ("--each seed=1 --output {sed} true", "Did you mean 'seed'"),
        ("--each n=1,2 --output same true", "would write same in different ways"),
        ("-i f --output f true", "both an input and an output"),
        ("-i d/f --output d/ true", "d holds an input"),
        ("--output ./ true", "holds the whole project"),
        ("--output ../ true", "holds the whole project"),
        ("--output= true", "the name of a file is empty"),
        ("--output .jobyard/state.db true", "in Jobyard's own folder"),
        ("echo {output}/x", "the job has no output"),
        ("-i absent true", "the input absent of"),
        ("--after nobody true", "no job or rule 'nobody'"),
        ("-j2 --cores 3 true", "needs 3 cores, and may use 2"),
        ("--on nowhere true", "there is no site 'nowhere'"),
        ("--retries x true", "retries"),
        ("echo {inptu}", "Did you mean {input}"),
    ],
)
def test_bad_input_is_refused_and_nothing_runs(project, words, error):
    reply = project.jobyard("submit", *words.split(), expect=2)
    assert error in reply.text and not reply.stdout
    assert not list(project.path.glob(".jobyard/allocations/*"))


def test_a_job_has_the_umask_of_its_own_submission(project, gates):
    submit(project, "-j2", "gate a; touch usual")
    project.command = ["sh", "-c", 'umask 077; exec "$@"', "sh", *project.command]
    submit(project, "-j2", "touch", "private")
    gates.open("a")
    project.jobyard("wait")
    assert [(project / name).stat().st_mode & 0o004 for name in ("usual", "private")] == [4, 0]


def test_a_protected_output_is_replaced_by_no_submission_or_other_rule(project):
    project.workflow('wf.rule("x", output=protected("d/p"), shell="echo precious >{output}")')
    project.run()
    for output in "d/p", "d/":
        reply = project.jobyard("submit", "--output", output, "echo new >d/p", expect=2)
        assert "d/p is protected" in reply.stderr
    project.workflow('wf.rule("y", output="d/p", shell="echo new >{output}")')
    assert "d/p is protected" in project.run(expect=2).stderr
    assert project.lines("d/p") == ["precious"]


@pytest.mark.parametrize(
    ("action", "state"), [("hold", "held"), ("cancel", "cancelled"), ("release", "done")]
)
def test_a_hold_or_cancellation_outlives_the_database(project, gates, action, state):
    first = submit(project, "gate", "first")
    # The second stays held, since the queue forgets a submission whose jobs have all ended.
    both = submit(project, "--after", first, "--each", "n=1,2", "touch ran{n}")
    project.jobyard("hold", both)
    name = f"{both}[n=1]"
    gates.open("first")
    until(lambda: project.states()[first] == "done" and not gates.controller)
    project.jobyard(action, name)
    if state == "done":
        project.jobyard("wait", name)
    until(lambda: not project.controllers() and not project.processes())
    for path in project.path.glob(".jobyard/state.db*"):
        path.unlink()
    project.jobyard("wait", expect=None)
    assert project.states()[name] == state
    assert (project / "ran1").exists() == (state == "done")


TWO_SETTINGS = """
    n = wf.config["n"]
    wf.job("a", input="source", output=f"a{n}", shell=f"gate a{n}; cp source a{n}")
    wf.job("b", input=f"a{n}", output=f"b{n}", shell=f"cp a{n} b{n}")
"""


def test_a_job_awaits_its_input_though_another_configuration_takes_its_makers_id(project, gates):
    gates.workflow("workflow.py", TWO_SETTINGS)
    project.write("source", "old")
    gates.open("a1", "a2")
    project.run("--set", "n=1")
    project.write("source", "newer")
    for name in "a1.go", "events":
        (project / name).unlink()
    run = gates.start("--set", "n=1", "-j2", running=["a1"])
    name = submit(project, "-i", "b1", "--output", "c", "cp b1 c")
    run.kill()
    project.run("--set", "n=2", "-j2")
    gates.open("a1")
    assert "it comes after b@" in project.jobyard("wait", "c", expect=1).text
    project.run("--set", "n=1")
    project.jobyard("wait", name)
    assert project.read("c") == "newer"


@pytest.mark.parametrize("bond", ["a hold", "a submitted job"])
def test_a_job_that_had_an_alias_is_the_same_job_in_the_next_run(project, gates, bond):
    gates.workflow("workflow.py", TWO_SETTINGS)
    project.write("source", "text")
    first = gates.start("--set", "n=1", "-j2", running=["a1"])
    second = gates.start("--set", "n=2", "-j2", running=["a2"])
    if bond == "a hold":
        project.jobyard("hold", "b@*", "--reason", "in doubt")
    else:
        submit(project, "-i", "b2", "--output", "c", "cp b2 c")
    second.kill()
    gates.open("a1", "a2")
    first.finish()
    if bond == "a hold":
        assert "in doubt" in project.run("--set", "n=2", expect=1).text
        assert "Nothing to do" in project.run("--set", "n=1").text
    else:
        project.run("--set", "n=2")
        project.jobyard("wait", "c")
    assert (project / "b2").exists() == (project / "c").exists() == (bond != "a hold")


def test_ctrl_c_spares_a_job_that_a_submitted_one_awaits(project, gates):
    gates.workflow("workflow.py", "job('a'); job('other')")
    run = gates.start("-j2", running=["a", "other"])
    submit(project, "-i", "a", "--output", "copy", "cp a copy")
    run.signal(signal.SIGINT)
    run.finish(expect=130)
    gates.open("a")
    project.jobyard("wait", "copy")
    assert project.read("copy") == "a\n" and project.states()["other"] == "cancelled"


def test_workers_stay_for_a_killed_run_while_a_submitted_job_is_served(project, gates):
    gates.workflow("workflow.py", "job('a'); job('b', 'a')")
    on_workers = "--on", "workers", "-o", "listen=127.0.0.1"
    run = gates.start(*on_workers)
    worker = project.start(command="worker")
    gates.await_starts("a")
    run.kill()
    project.jobyard("wait", submit(project, "true"))
    until(lambda: not gates.controller)
    gates.open("a", "b")
    project.run(*on_workers)
    worker.finish()
    assert gates.starts == ["a", "b"]
