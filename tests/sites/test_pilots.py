"""When pilots are asked for, and what happens when they cannot help."""

import signal
import time

import pytest
from support.pilot_runs import PilotRuns, journals, offers, short_jobs, with_pilots
from support.project import until
from support.site_runs import await_events, calls, causes, gated, ran_once, wrap


@pytest.fixture
def site(queue):
    return with_pilots("fake")


def submitted(project):
    """What each submission was named for."""
    return [line.split()[1].partition(".")[0] for line in project.lines("fake-submit.calls")]


class TestRuns(PilotRuns):
    @pytest.fixture(params=["127.0.0.1", "off"], ids=["channel", "shared-folder"])
    def site(self, queue, request):
        return with_pilots("fake", listen=request.param)


def test_a_chain_gets_one_pilot_of_one_core(project, site):
    project.workflow("""
        for n in range(10):
            wf.job(f"s{n}", input=f"{n - 1}" if n else None, output=f"{n}", shell="touch {output}")
    """)
    project.run(*site, "--pilots", 10)
    assert submitted(project) == ["pilot"]
    assert [offer["cores"] for offer in offers(project)] == [1]


def test_long_and_wide_jobs_are_submitted_by_themselves(project, site):
    project.workflow("""
        wf.job("long", shell="true", time="3h")
        wf.job("wide", shell="true", cores=16)
        wf.job("brief", shell="true", time="1m")
    """)
    project.run(*site)
    assert sorted(submitted(project)) == ["long", "pilot", "wide"]
    project.run(*site, "--force", "long")  # it was quick, and must still have its three hours
    assert submitted(project)[3:] == ["long"]


def test_many_quick_jobs_that_declare_hours_get_pilots_that_are_long_enough(project, site):
    project.workflow("""
        wf.rule("one", output="out/{i}", shell="touch {output}", time="3h")
        wf.target(expand("out/{i}", i=range(16)))
    """)
    project.run()
    project.run(*site, "--force", "one")
    assert set(submitted(project)) == {"pilot"}
    assert all(3 * 3600 < offer["lifetime"] < 4 * 3600 for offer in offers(project))


def test_a_wave_that_meets_a_submit_limit_shrinks_and_the_run_says_so(project, site):
    short_jobs(project, 32)
    wrap(
        project,
        "fake-submit",
        'case "$*" in *--array*) echo too many >&2; exit 1;; esac; real "$@"',
    )
    assert "takes no more jobs for now" in project.run(*site).stderr
    assert set(submitted(project)) == {"pilot"}


def test_a_rule_with_its_own_preamble_has_its_own_pilots_whose_failure_stops_no_others(
    project, site
):
    project.write(
        "jobyard.toml",
        project.read("jobyard.toml")
        + '\n[sites.fake.rules.own]\npreamble = ["export TOOL=loaded"]'
        + "\n[sites.fake.rules.apart]\nalone = true"
        + '\n[sites.fake.rules.broken]\npreamble = ["false"]',
    )
    project.workflow("""
        wf.job("broken", shell="true")
        wf.job("apart", shell="true")
        for name in "own", "plain":
            wf.job(name, output=name, shell="(printenv TOOL || echo) > {output}")
    """)
    said = project.run(*site, "-k", expect=1).stderr
    assert (project.read("own"), project.read("plain")) == ("loaded\n", "\n")
    assert "No more pilots for broken go to" in said
    assert [name for name in submitted(project) if name != "pilot"] == ["apart", "broken"]


def test_a_job_that_states_no_memory_avoids_a_pilot_that_was_sized_for_another(project, site):
    project.workflow("""
        wf.job("small", shell="true", memory="50M")
        wf.job("plain", shell="true", after=["small"])
    """)
    project.run(*site)
    assert submitted(project) == ["pilot", "pilot"]


def test_off_submits_every_job(project, site):
    short_jobs(project, 3)
    project.run(*site, "--pilots", "off")
    assert submitted(project) == ["one"] and not journals(project)


def test_a_job_that_is_cut_off_keeps_its_retries_and_its_checkpoint(project, site):
    project.workflow("""
        wf.job("slow", output="out", checkpoint=True, shell='''
            if [ -e {checkpoint}/saved ]; then cp {checkpoint}/saved out; exit; fi
            echo half > {checkpoint}/saved; sleep 200''')
    """)
    project.run(*site, "-o", "pilot_time=8s")
    assert project.read("out") == "half\n"
    assert causes(project) == ["preempted", "success"]
    assert submitted(project)[-1] == "slow"  # and it is not put in a pilot again


def test_no_job_starts_in_a_pilot_that_has_too_little_time(project, site):
    project.workflow(f"""
        wf.job("first", shell={gated(project, "first")!r})
        wf.job("second", shell="true", time="13s", after=["first"])
    """)
    run = project.start(*site, "-o", "pilot_time=30s")
    await_events(project, "start first")
    (offer,) = offers(project)
    until(lambda: offer["deadline"] - time.time() < 12.5)
    project.write("first.go")
    run.finish()
    jobs = project.jobs()
    assert jobs["first"]["native_id"] != jobs["second"]["native_id"]
    assert causes(project, "second") == ["success"]


def test_after_three_pilots_fail_their_error_is_shown_and_no_more_go(project, site):
    project.workflow('wf.job("only", shell="true")')
    reply = project.run(*site, "-o", "preamble=no-such-module load tool", expect=1)
    assert submitted(project) == ["pilot", "pilot", "pilot", "only"]
    assert "3 pilots in a row did not start" in reply.stderr
    assert "no-such-module: command not found" in reply.stderr.partition("FAILED")[0]


def test_a_site_whose_nodes_lack_jobyard_runs_the_jobs_directly(project, site):
    short_jobs(project, 2)
    reply = project.run(*site, "-o", "python=/no/such/python")
    assert "a pilot needs Jobyard" in reply.stderr
    assert set(project.states().values()) == {"done"}


@pytest.mark.parametrize(("words", "cores"), [("no", 4), ("too long", 8)])
def test_a_refused_pilot_is_followed_by_one_with_less_of_what_was_blamed(
    project, site, words, cores
):
    short_jobs(project, 8)
    refuse = f'case "$*" in *"--time 7200"*) echo {words} >&2; exit 1;; esac; real "$@"'
    wrap(project, "fake-submit", refuse)
    project.run(*site)
    assert set(submitted(project)) == {"pilot"}
    assert max(offer["cores"] for offer in offers(project)) == cores


def test_a_refused_wave_counts_as_one_refusal(project, site):
    project.write("jobyard.toml", project.read("jobyard.toml").replace("array_flag", "# "))
    short_jobs(project, 8)
    refuse = 'case "$*" in *"--time 7200"*) echo too long >&2; exit 1;; esac; real "$@"'
    wrap(project, "fake-submit", refuse)
    reply = project.run(*site, "-o", "pilot_cores=2")
    assert set(submitted(project)) == {"pilot"} and "No more pilots" not in reply.stderr


def test_pilots_that_join_and_leave_at_once_are_not_sent_for_ever(project, site):
    project.workflow('wf.job("only", shell="true")')
    reply = project.run(*site, "-o", "pilot_wait=0.000001s", seconds=60)
    assert submitted(project) == ["pilot", "pilot", "pilot", "only"]
    assert "left before it had started a job" in reply.stderr


def test_a_gpu_job_goes_by_itself_if_its_pilot_finds_no_gpu(project, site):
    project.env["CUDA_VISIBLE_DEVICES"] = ""
    project.workflow('wf.job("only", shell="true", gpus=1)')
    reply = project.run(*site, "-o", "gpus_flag=", seconds=60)
    assert submitted(project) == ["pilot", "only"]
    assert "found fewer GPUs" in reply.stderr


def busy_pilot(project, site):
    project.workflow(f"""
        wf.job("first", shell={gated(project, "first")!r})
        wf.job("second", shell="true", after=["first"])
    """)
    run = project.start(*site)
    await_events(project, "start first")
    return run


def await_leaving(project):
    until(lambda: all(each[-1]["type"] == "left" for each in journals(project).values()))


def test_a_drain_lets_a_pilots_job_finish_and_the_pilot_go(project, site):
    run = busy_pilot(project, site)
    run.signal(signal.SIGTERM)
    until(lambda: "Draining" in run.text)
    project.write("first.go")
    run.finish(expect=143)
    assert project.states() == {"first": "done", "second": "waiting"}
    await_leaving(project)


def test_ctrl_c_cancels_a_pilots_job_and_lets_the_pilot_go(project, site):
    run = busy_pilot(project, site)
    run.signal(signal.SIGINT)
    run.finish(expect=130)
    assert project.states() == {"first": "cancelled", "second": "waiting"}
    await_leaving(project)


def test_a_pilots_job_is_held_with_no_controller(project, site):
    busy_pilot(project, site).kill()
    project.jobyard("hold", "first")
    assert project.states()["first"] == "held"
    assert causes(project, "first") == ["cancelled"]


@pytest.mark.parametrize("elsewhere", [False, True], ids=["pilots-off", "local"])
def test_a_run_that_wants_no_pilots_awaits_the_old_one_and_lets_it_go(project, site, elsewhere):
    busy_pilot(project, site).kill()
    run = project.start(*([] if elsewhere else [*site, "--pilots", "off"]))
    project.write("first.go")
    run.finish()
    assert ran_once(project, "first")
    assert submitted(project) == (["pilot"] if elsewhere else ["pilot", "second"])
    await_leaving(project)


def test_queued_pilots_are_cancelled_when_their_work_has_gone(project, site, queue):
    short_jobs(project, 3)
    (queue / "paused").touch()
    run = project.start(*site)
    until(lambda: list(queue.glob("101*")))
    project.jobyard("cancel", "--all")
    run.finish(expect=1)
    assert calls(project, "fake-cancel") >= 1 and not journals(project)


def test_an_idle_pilot_leaves_while_a_long_job_goes_on(project, site):
    project.workflow(f"""
        wf.job("brief", shell="true")
        wf.job("long", shell={gated(project, "long")!r}, time="3h")
        wf.job("last", shell="true", after=["long"])
    """)
    run = project.start(*site, "-o", "pilot_idle=1s")
    until(lambda: any(each[-1]["type"] == "left" for each in journals(project).values()))
    project.write("long.go")
    run.finish()
    assert len(journals(project)) == 2


def test_a_pilot_takes_no_new_job_from_a_run_with_other_variables(project, site):
    project.workflow(f"""
        wf.job("first", output="a", shell={gated(project, "first") + "; touch a"!r})
        wf.job("second", input="a", output="b", shell="echo $RATE > b")
    """)
    project.env["RATE"] = "1"
    run = project.start(*site)
    await_events(project, "start first")
    run.kill()
    project.env["RATE"] = "2"
    run = project.start(*site)
    until(lambda: "adopted" in run.text)
    project.write("first.go")
    run.finish()
    assert project.read("b") == "2\n" and ran_once(project, "first")
