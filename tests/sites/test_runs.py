"""Whole runs on a scheduler that behaves."""

import signal

import pytest
from support.project import until
from support.site_runs import (
    SiteRuns,
    await_events,
    await_job,
    calls,
    causes,
    gated,
    on,
    own_files,
    ran_once,
    wrap,
)


def configure(project, text):
    project.write("jobyard.toml", project.read("jobyard.toml") + text)


def queued_or_running(queue):
    states = [job.read_text().split()[1] for job in queue.glob("*.job")]
    return states.count("queued") + states.count("running")


class TestRuns(SiteRuns):
    @pytest.fixture(params=[{}, {"python": "none"}], ids=["worker", "sh"])
    def site(self, queue, request):
        return on("fake", **request.param)


def test_why_status_and_logs_give_the_schedulers_words(project, site, queue):
    (queue / "paused").touch()
    project.workflow("wf.job('only', shell='echo hello')")
    run = project.start(*site)
    until(lambda: "queued on fake as 101; Priority" in project.jobyard("why", "only").stdout)
    assert ["only", "queued", "1", "101"] in map(
        str.split, project.jobyard("status").stdout.splitlines()
    )
    (queue / "paused").unlink()
    run.finish()
    (entry,), logs = project.json("logs")["logs"], project.jobyard("logs", "only")
    assert entry["native_id"] == project.jobs()["only"]["native_id"] == "101"
    assert logs.stdout == "hello\n" and f"on {entry['node']} as 101" in logs.stderr


def test_like_jobs_cost_few_calls_and_leave_few_files(project, queue):
    project.workflow("""
        wf.rule("one", output="out/{i}", shell="echo {wildcards.i} | tee {output}")
        wf.target(expand("out/{i}", i=range(30)))
    """)
    project.run(*on("fake", poll=60, python="none"))
    assert calls(project, "fake-submit") == 1
    assert calls(project, "fake-status") <= 4
    assert len(own_files(project)) < 15
    assert project.jobyard("logs", "out/17").stdout == "17\n"


def test_max_queued_is_never_exceeded(project, site, queue):
    project.workflow(f"""
        for n in range(5):
            wf.job(f"job{{n}}", shell={gated(project, "any")!r})
    """)
    run = project.start(*site, "-o", "max_queued=2")
    await_events(project, "start any", "start any")
    assert queued_or_running(queue) == 2
    waiting = [name for name, state in project.states().items() if state == "waiting"]
    assert len(waiting) == 3
    assert "it waits for resources" in project.jobyard("why", waiting[0]).stdout
    project.write("any.go")
    run.finish()


def test_rules_have_their_own_site_options_and_names(project, site):
    configure(
        project,
        """preamble = ["export WHO='the site'"]
        job_name = "{project}-{rule}"
        [sites.fake.rules.special]
        preamble = ["export WHO=special"]
        extra = ["--memory", "77"]
        """,
    )
    project.workflow("""
        wf.job("plain", shell="echo $WHO > plain")
        wf.job("special", shell="echo $WHO > special")
        wf.job("here", shell="echo ${WHO:-nobody} > here", local=True, after=["plain"])
    """)
    project.run(*site)
    assert [project.read(name) for name in ("plain", "special", "here")] == [
        *("the site\n", "special\n", "nobody\n")
    ]
    plain, special = sorted(project.lines("fake-submit.calls"))
    assert plain.startswith("--name project-plain.") and "--memory" not in plain
    assert special.startswith("--name project-special.") and "--memory 77" in special
    assert project.jobs()["here"]["native_id"] is None


def test_a_local_run_sends_a_rule_to_its_own_site(project, queue):
    project.workflow("""
        wf.job("here", output="a", shell="echo ${FAKE_TASK:-here} > a")
        wf.job("there", input="a", output="b", shell="(cat a; echo $FAKE_TASK) > b", site="fake")
    """)
    project.run()
    assert project.read("b") == "here\n1\n"


def test_local_rules_keep_within_local_cores(project, site):
    project.workflow("""
        for n in range(4):
            wf.job(f"job{n}", shell="mkdir busy; sleep 0.2; rmdir busy", local=True)
    """)
    project.run(*site, "--local-cores", "1")
    assert set(project.states().values()) == {"done"}
    assert not calls(project, "fake-submit")


def test_a_preamble_may_change_folder(project, site):
    project.workflow("wf.job('only', output='ran', shell='echo $WHERE > ran')")
    project.run(*site, "-o", "preamble=cd /; export WHERE=$PWD # no more")
    assert project.read("ran") == "/\n"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("no-such-module load gcc", "no-such-module: command not found"),
        ("false", "the preamble exited with status 1"),
    ],
)
def test_a_failing_preamble_fails_the_job_with_its_words(project, site, line, words):
    project.workflow("wf.job('only', shell='touch ran')")
    assert words in project.run(*site, "-o", f"preamble={line}", expect=1).text
    assert project.states() == {"only": "failed"}
    assert not (project / "ran").exists()


def test_a_drain_finishes_running_jobs_and_takes_back_queued_ones(project, site, queue):
    project.workflow(f"""
        wf.job("runs", shell={gated(project, "runs")!r})
        wf.job("first", shell={gated(project, "first")!r})
        wf.job("waits", shell="touch ran", after=["first"])
    """)
    run = project.start(*site)
    await_events(project, "start runs", "start first")
    (queue / "paused").touch()
    project.write("first.go")
    await_job(project, "waits", state="queued")
    run.signal(signal.SIGTERM)
    until(lambda: queued_or_running(queue) == 1)
    project.write("runs.go")
    run.finish(143)
    assert project.states() == {"runs": "done", "first": "done", "waits": "waiting"}
    assert not (project / "ran").exists()


@pytest.mark.parametrize("python", [[], ["-o", "python=none"]], ids=["worker", "sh"])
def test_ctrl_c_leaves_nothing_in_the_queue(project, site, queue, python):
    project.workflow(f"wf.job('only', shell={gated(project, 'only')!r})")
    run = project.start(*site, *python)
    await_events(project, "start only")
    run.signal(signal.SIGINT)
    run.finish(130)
    assert project.states() == {"only": "cancelled"}
    assert not queued_or_running(queue)


@pytest.mark.parametrize("link", ['input=f"{n}/model"', 'after="train"'])
def test_a_handed_over_child_counts_though_another_configuration_has_its_parents_id(
    project, site, queue, link
):
    project.workflow(f"""
        wf = Workflow(config={{"n": "1"}})
        n = wf.config["n"]
        def command(name):
            wait = f"until [ -e {{name}}.go ]; do sleep 0.1; done"
            return f"echo {{name}}{{n}} >> events; {{wait}}; echo {{n}} > {{{{output}}}}"
        wf.job("train", output=f"{{n}}/model", shell=command("train"))
        wf.job("plot", {link}, output=f"{{n}}/plot", shell=command("plot"))
    """)
    for n in "12":
        project.run(*site, "--submit-all", "--set", f"n={n}")
    project.write("train.go")
    await_events(project, "plot1", "plot2")
    project.run(*site, "--submit-all", "--set", "n=1")
    project.write("plot.go")
    until(lambda: not queued_or_running(queue))
    for n in "12":
        project.run(*site, "--set", f"n={n}")
    assert sorted(project.lines("events")) == ["plot1", "plot2", "train1", "train2"]


@pytest.mark.parametrize("python", [[], ["-o", "python=none"]], ids=["worker", "sh"])
def test_submit_all_runs_with_no_controller_and_stops_at_a_failed_parent(
    project, site, queue, python
):
    project.workflow("""
        wf.job("good", output="a", shell="echo good >> events; echo 1 > a")
        wf.job("child", input="a", output="b", shell="echo child >> events; cp a b")
        wf.job("bad", output="c", shell="touch c; test -e mended")
        wf.job("orphan", input="c", output="d", shell="echo orphan >> events; cp c d")
        wf.job("last", input="d", shell="echo last >> events")
    """)
    (queue / "paused").touch()
    project.run(*site, *python, "--submit-all")
    assert set(project.states().values()) == {"queued"}
    (queue / "paused").unlink()
    until(lambda: not queued_or_running(queue))
    states = project.states()
    assert list(states.values()) == ["done", "done", "failed", "waiting", "waiting"], states
    assert project.lines("events") == ["good", "child"]
    assert "exit code 1" in project.run(*site, *python, expect=1).text
    project.write("mended")
    project.run(*site, *python)
    assert project.lines("events") == ["good", "child", "orphan", "last"]
    assert "Nothing to do" in project.run(*site).stdout


def test_a_run_that_joins_hears_of_the_failure_of_a_job_submitted_ahead(project, site, queue):
    project.workflow("""
        wf.job("parent", output="a", shell="touch a")
        wf.job("child", input="a", output="b", shell="exit 3")
    """)
    (queue / "paused").touch()
    project.run(*site, "--submit-all")
    project.jobyard("submit", "sleep 60")  # its controller has no workflow
    run = project.start(*site)
    until(lambda: "to run" in run.text)
    (queue / "paused").unlink()
    assert "exit code 3" in run.finish(1, seconds=20)


def test_a_graph_that_cannot_be_handed_over_says_so(project, site):
    project.workflow("wf.job('here', shell='true', local=True)")
    assert "run without --submit-all" in project.run(*site, "--submit-all", expect=1).text
    assert project.states() == {"here": "waiting"}


def test_hold_and_cancel_work_with_no_controller(project, site, queue):
    project.workflow(f"""
        wf.job("runs", shell={gated(project, "runs")!r})
        wf.job("waits", shell="true", after=["runs"])
    """)
    project.run(*site, "--submit-all")
    await_events(project, "start runs")
    project.jobyard("cancel", "waits")
    project.jobyard("hold", "runs")
    assert project.states() == {"runs": "held", "waits": "cancelled"}
    assert not queued_or_running(queue)


def test_a_run_without_the_site_adopts_the_jobs_left_there(project, site):
    project.workflow(f"wf.job('only', shell={gated(project, 'only')!r})")
    project.run(*site, "--submit-all")
    await_events(project, "start only")
    run = project.start()
    until(lambda: calls(project, "fake-status"))
    project.write("only.go")
    run.finish()
    assert ran_once(project, "only") and causes(project) == ["success"]


def test_doctor_reports_what_works_and_leaves_nothing(project, queue):
    checks = project.json("doctor", "--on", "fake")["checks"]
    names = "submission", "file system", "shared files", "python", "shell", "clock skew"
    assert {one["check"]: one["status"] for one in checks} == dict.fromkeys(names, "ok")
    bare = project.jobyard("doctor", "--on", "fake", "-o", "python=none")
    assert "the node has no Jobyard" in bare.stdout
    (queue / "paused").touch()
    waited = project.jobyard("doctor", "--on", "fake", "--timeout", "3s", expect=1)
    assert "never started" in waited.stdout and not queued_or_running(queue)
    wrap(project, "fake-submit", "echo no such account >&2; exit 1")
    assert "no such account" in project.jobyard("doctor", "--on", "fake", expect=1).stdout
    assert not list(project.path.glob("jobyard-doctor-*"))


def test_sites_lists_the_sites_and_their_faults(project, queue):
    configure(project, '[sites.bare]\nbackend = "cluster"\n')
    reply = project.jobyard("sites", "local", "fake", "bare", expect=1)
    rows = {line.split()[0]: line for line in reply.stdout.splitlines() if line}
    assert "1/1" in rows["local"] and "cluster" in rows["fake"]
    assert "no command for submit" in rows["bare"]


def test_a_job_that_is_out_keeps_its_site_in_a_run_without_one(project, site):
    command = f"{gated(project, 'j')}; [ -e once ] || {{ touch once; exit 1; }}"
    project.workflow(f"wf.job('j', retries=1, shell={command!r})")
    project.run(*site, "--submit-all")
    await_events(project, "start j")
    run = project.start()
    project.write("j.go")
    run.finish()
    assert len(project.history()) == calls(project, "fake-submit") == 2
