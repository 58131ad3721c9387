"""A scheduler that fails, lies or acts by itself."""

import contextlib
import signal

import psutil
import pytest
from support.project import until
from support.site_runs import (
    SiteFaults,
    await_calls,
    await_events,
    await_job,
    calls,
    causes,
    gated,
    ran_once,
    watch,
    wrap,
)

WITH_EACH_RUNNER = pytest.mark.parametrize(
    "python", [[], ["-o", "python=none"]], ids=["worker", "sh"]
)


class TestFaults(SiteFaults):
    submit, cancel = "fake-submit", "fake-cancel"


def kill_without_warning(queue, native_id, verdict):
    path = queue / f"{native_id}.verdict"
    path.write_text(verdict)
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("FAKE_VERDICT") == str(path):
                process.suspend()
                found.append(process)
    for process in reversed(found):
        with contextlib.suppress(psutil.Error):
            process.kill()


@WITH_EACH_RUNNER
def test_the_schedulers_out_of_memory_overrules_exit_0(project, site, python):
    project.workflow("""
        wf.job("big", output="out", memory="40M", time="10m", shell='''
            head -c 40000000 /dev/zero | tail -c 40000000 > /dev/null
            [ {attempt} = 2 ] || echo out_of_memory > "$FAKE_VERDICT"
            echo {attempt} > out''')
        wf.job("reader", input="out", output="copy", shell="cp out copy")
    """)
    project.run(*site, *python)
    assert causes(project, "big") == ["out_of_memory", "success"]
    first, second, _ = project.lines("fake-submit.calls")
    assert "--memory 40 --time 600" in first and "--memory 80 --time 600" in second
    assert project.read("copy") == "2\n"


def test_a_killed_and_forgotten_job_is_lost_within_three_polls(project, site, queue):
    project.workflow(f"wf.job('only', shell={gated(project, 'only')!r})")
    run = project.start(*site)
    await_events(project, "start only")
    native_id = await_job(project, "only")["native_id"]
    wrap(project, "fake-status", 'real | tee "$here/list"; [ -s "$here/list" ] || echo >>"$here/0"')
    kill_without_warning(queue, native_id, "forgotten")
    project.write("only.go")
    run.finish()
    assert causes(project) == ["node_lost", "success"]
    assert 1 <= len(project.lines("0")) <= 3


def test_a_failing_status_command_harms_no_job(project, site, queue):
    project.workflow(f"""
        wf.job("runs", shell={gated(project, "runs")!r})
        wf.job("first", shell={gated(project, "first")!r})
        wf.job("waits", shell={gated(project, "waits")!r}, after=["first"])
    """)
    run = project.start(*site, "-q")  # a progress line may come at any time
    await_events(project, "start runs", "start first")
    (queue / "paused").touch()
    wrap(project, "fake-status", "echo the server is away >&2; exit 1")
    project.write("first.go")
    await_job(project, "waits", state="queued")  # so a receipt was enough
    await_calls(project, "fake-status", 2)
    said = run.text
    await_calls(project, "fake-status", 4)
    assert "the server is away" in said and run.text == said
    watch(project, "fake-status")
    until(lambda: run.text.endswith("fake answers again.\n"))
    for name in "runs.go", "waits.go":
        project.write(name)
    (queue / "paused").unlink()
    run.finish()
    assert ran_once(project, "runs", "first", "waits")
    assert calls(project, "fake-submit") == 2


@WITH_EACH_RUNNER
@pytest.mark.parametrize("lie", ["exit 0", "real | sed s/running/ended/"], ids=["absent", "ended"])
def test_a_running_job_outlives_a_status_command_that_is_wrong(project, site, python, lie):
    project.workflow(f"wf.job('only', shell={gated(project, 'only')!r})")
    run = project.start(*site, *python, "-o", "poll=3")
    await_events(project, "start only")
    until(lambda: project.states()["only"] == "running")
    wrap(project, "fake-status", lie)
    await_calls(project, "fake-status", 4)
    project.write("only.go")
    run.finish()
    assert ran_once(project, "only")
    assert calls(project, "fake-submit") == 1


@pytest.mark.parametrize(
    ("first_call", "submissions"),
    [
        ("", 2),
        ('real "$@" >/dev/null', 1),
        # The request surfaces only after it has been given up and sent again.
        ('(until [ -e "$here/events" ]; do sleep 0.1; done; real "$@") >/dev/null 2>&1 &', 2),
    ],
    ids=["not queued", "queued", "queued late"],
)
def test_a_submission_that_times_out_runs_once(project, site, queue, first_call, submissions):
    project.workflow(f"wf.job('only', shell={gated(project, 'only')!r})")
    script = f'mkdir "$here/tried" || {{ real "$@"; exit; }}\n{first_call}\n'
    wrap(project, "fake-submit", script + "echo timed out >&2; exit 1")
    run = project.start(*site)
    await_job(project, "only", state="running")
    if "until" in first_call:
        until(lambda: any(" ended " in job.read_text() for job in queue.glob("*.job")))
    project.write("only.go")
    run.finish()
    assert ran_once(project, "only")
    assert calls(project, "fake-submit") == submissions
    assert causes(project) == ["success"]


@WITH_EACH_RUNNER
def test_a_requeued_job_starts_again_alone_and_clean(project, site, queue, python):
    command = f"echo {{attempt}} >> out; {gated(project, 'only')}"
    project.workflow(f"wf.job('only', output='out', shell={command!r}, retries=2)")
    run = project.start(*site, *python)
    await_events(project, "start only")
    kill_without_warning(queue, await_job(project, "only")["native_id"], "requeued")
    await_events(project, "start only", "start only")
    project.write("only.go")
    run.finish()
    assert project.lines("events") == ["start only", "start only", "end only"]
    assert project.read("out") == "2\n"


def test_a_submit_limit_makes_jobs_wait_and_only_the_impossible_is_held(project, site):
    project.workflow("""
        wf.job("huge", shell="true", memory="9T")
        for n in range(4):
            wf.job(f"small{n}", shell="echo ran >> events")
    """)
    script = """
        case $* in *--memory*) echo no node has so much >&2; exit 1; esac
        if [ ! -e "$here/room" ] || [ "$3" = --array ]; then echo too many jobs >&2; exit 1; fi
        real "$@"
    """
    wrap(project, "fake-submit", script)
    run = project.start(*site, "-k")
    until(lambda: "too many jobs" in project.jobyard("why", "small3").stdout)
    project.write("room")
    run.finish(1)
    jobs = project.jobs()
    assert jobs["huge"]["state"] == "held" and "no node has so much" in jobs.pop("huge")["reason"]
    assert {(job["state"], job["attempts"]) for job in jobs.values()} == {("done", 1)}
    assert project.lines("events") == ["ran"] * 4


def test_a_failed_cancellation_is_repeated_even_by_the_next_controller(project, site):
    project.workflow(f"wf.job('only', shell={gated(project, 'only')!r})")
    wrap(project, "fake-cancel", "echo not now >&2; exit 1")
    first = project.start(*site, "--grace", "1")
    await_events(project, "start only")
    project.jobyard("hold", "only")
    until(lambda: calls(project, "fake-cancel") >= 2)
    assert project.states() == {"only": "running"}
    first.kill()
    watch(project, "fake-cancel")
    project.run(*site, expect=1)
    assert project.states() == {"only": "held"}
    assert project.lines("events") == ["start only"]
    until(lambda: not project.processes())


def test_inherited_scheduler_variables_do_not_reach_a_submission(project, site):
    inherited = "SLURM_JOB_ID", "SLURM_MEM_PER_CPU", "SBATCH_ARRAY_INX", "OAR_JOB_ID", "SGE_TASK_ID"
    settings = {"SLURM_CONF", "SBATCH_ACCOUNT", "_CONDOR_SCHEDD_HOST"}
    project.env |= dict.fromkeys([*inherited, "_CONDOR_JOB_AD", *settings], "7")
    project.workflow("wf.job('only', shell='env > seen')")
    project.run(*site)
    seen = {line.partition("=")[0] for line in project.lines("seen")}
    assert settings <= seen and seen.isdisjoint([*inherited, "_CONDOR_JOB_AD"])


def test_a_job_submitted_ahead_runs_again_if_its_parent_is_overruled(project, site, queue):
    project.workflow("""
        wf.job("big", output="out", memory="8M", shell='''echo {attempt} > out
            [ {attempt} = 2 ] || echo out_of_memory > "$FAKE_VERDICT" ''')
        wf.job("reader", input="out", output="copy", shell="cp out copy")
        wf.job("last", input="copy", output="end", shell="cp copy end")
    """)
    (queue / "paused").touch()
    project.run(*site, "-o", "python=none", "--submit-all")
    (queue / "paused").unlink()
    until((project / "end").exists)
    project.run(*site, "-o", "python=none")
    assert project.read("end") == "2\n"


def test_jobs_on_a_site_that_is_gone_can_be_assumed_dead(project, site, queue):
    (queue / "paused").touch()
    project.workflow("wf.job('only', shell='true')")
    project.run(*site, "--submit-all")
    wrap(project, "sh", 'case $* in *missing:*) echo no route >&2; exit 1; esac; real "$@"')
    assert "no route" in project.run(expect=2).stderr
    project.jobyard("cancel", "--all", "--assume-dead")
    assert project.states() == {"only": "cancelled"}
    project.run()
    assert project.states() == {"only": "done"}


@WITH_EACH_RUNNER
def test_an_output_that_its_node_has_seen_is_awaited_while_others_go_on(project, site, python):
    project.workflow("""
        wf.job("late", output="late", shell="touch began; until [ -e go ]; do sleep 0.1; done; date >late")
        wf.job("reader", input="late", output="copy", shell="cp late copy")
        wf.job("other", shell="until [ -e hidden ]; do sleep 0.1; done")
        wf.job("last", after="other", shell="true")
    """)  # noqa: E501
    run = project.start(*site, *python, "--output-wait", 0)
    until((project / "began").exists)
    run.signal(signal.SIGSTOP)
    project.write("go")
    journals = (project / ".jobyard/allocations").glob
    until(lambda: any(b'"receipt"' in path.read_bytes() for path in journals("*/*.journal")))
    (project / "late").rename(project / "hidden")
    run.signal(signal.SIGCONT)
    until(lambda: project.states()["last"] == "done")
    assert "waiting for its outputs" in project.jobyard("why", "late").text
    (project / "hidden").rename(project / "late")
    run.finish()
    assert causes(project, "late") == ["success"]
