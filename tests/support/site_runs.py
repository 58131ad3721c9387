"""What must hold for whole runs on every site. A subclass gives the fixture `site`."""

import os
import shlex
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import pytest
from support import together
from support.project import until

WORDCOUNT = Path(__file__).parents[2] / "examples/wordcount/workflow.py"
BOOKS = {"ash": "One two, two; three three three", "b e'ch çedar": "Two four"}
PATIENCE = 200  # seconds; the testbeds share a small machine


def on(site, **options):
    """The arguments of a run in which each job has an allocation of its own."""
    settings = (word for key, value in options.items() for word in ("-o", f"{key}={value}"))
    return ["--on", site, "--pilots", "off", *settings]


def wrap(project, command, script):
    """Put a script in front of a command on the project's PATH. It calls that one as `real`."""
    real = shutil.which(command, path=project.env["PATH"].removeprefix(f"{project / 'bin'}:"))
    project.write(
        "bin/new",
        f'#!/bin/sh\nreal() {{ {shlex.quote(real)} "$@"; }}\n'
        f"here={shlex.quote(str(project.path))}\n"
        f'echo "$*" >>"$here/{command}.calls"\n{script}\n',
    )
    (project / "bin/new").chmod(0o755)
    (project / "bin/new").rename(project / "bin" / command)
    if not project.env["PATH"].startswith(f"{project / 'bin'}:"):
        project.env["PATH"] = f"{project / 'bin'}:{project.env['PATH']}"


def watch(project, *commands):
    for command in commands:
        wrap(project, command, 'real "$@"')


def calls(project, command):
    return len(project.lines(f"{command}.calls"))


def await_calls(project, command, more):
    wanted = calls(project, command) + more
    until(lambda: calls(project, command) >= wanted, PATIENCE)


def gated(project, name):
    """A command that notes its start, waits for the file NAME.go, and notes its end."""
    events, gate = (shlex.quote(str(project / file)) for file in ("events", f"{name}.go"))
    return (
        f"echo start {name} >> {events}; for _ in $(seq 1500); do [ ! -e {gate} ] || break;"
        f" sleep 0.3; done; echo end {name} >> {events}"
    )


def await_events(project, *events):
    until(lambda: not Counter(events) - Counter(project.lines("events")), PATIENCE)


def await_job(project, name, **wanted):
    """The job's entry in `status`, once it has these values and a native id."""

    def arrived():
        job = project.jobs().get(name, {})
        return job.get("native_id") and wanted.items() <= job.items() and job

    return until(arrived, PATIENCE)


def ran_once(project, *names):
    expected = [f"{event} {name}" for name in names for event in ("start", "end")]
    return sorted(project.lines("events")) == sorted(expected)


def causes(project, *names):
    return [attempt["cause"] for attempt in project.history(*names)]


def own_files(project):
    return [name for _, _, names in os.walk(project / ".jobyard") for name in names]


class SiteRuns:
    def test_the_word_count_example(self, project, site):
        for name, text in BOOKS.items():
            project.write(f"books/{name}.txt", text)
        run = WORDCOUNT, "--set", "data=books", *site
        project.run(*run, seconds=PATIENCE)
        assert project.read("top.tsv") == "three\t3\ntwo\t3\nfour\t1\none\t1\n"
        assert project.read("counts/b e'ch çedar.tsv") == "four\t1\ntwo\t1\n"
        assert not list((project / "words").iterdir())
        jobs = project.jobs().values()
        assert [(job["state"], job["attempts"]) for job in jobs] == [("done", 1)] * 5
        assert all(job["node"] and job["native_id"] for job in jobs)
        assert "Nothing to do" in project.run(*run).stdout

    def test_each_way_of_ending_comes_home(self, project, site):
        project.write("in/-it's $HOME", "text")
        project.workflow("""
            wf.job("fails", output="part", env={"WORD": "boom"}, log=["logs/the cause", "unused"],
                   shell="echo half > part; echo $WORD >&2; echo why > {log[0]}; exit 3")
            wf.job("forgets", output="absent", shell="true")
            wf.job("resumes", input="in/-it's $HOME", output=directory("a tree"), shell='''
                if [ {attempt} = 1 ]; then cp {input} {checkpoint}/saved; exit 85; fi
                mkdir -p {output}/empty; cp {checkpoint}/saved {output}''')

            @wf.job("raises", env={"WORD": "good"})
            def raises(job):
                raise ValueError("no " + __import__("os").environ["WORD"])
        """)
        project.run(*site, "-k", "--output-wait", "1", expect=1, seconds=PATIENCE)
        assert {name: (job["state"], job["cause"]) for name, job in project.jobs().items()} == {
            "fails": ("failed", "exit_code"),
            "forgets": ("failed", "missing_output"),
            "resumes": ("done", "success"),
            "raises": ("failed", "exit_code"),
        }
        logs = {entry["job"]: entry["output"] for entry in project.json("logs")["logs"]}
        assert logs["fails"] == "boom\n" and "ValueError: no good" in logs["raises"]
        assert not (project / "part").exists()
        assert project.json("logs", "fails")["logs"][0]["log_ends"] == {"logs/the cause": "why"}
        assert project.read("a tree/saved") == "text" and (project / "a tree/empty").is_dir()

    def test_a_group_a_pipeline_and_a_graph_that_grows(self, project, site):
        together.try_them(project, *site, seconds=PATIENCE)
        where = {name: job["native_id"] for name, job in project.jobs().items()}
        assert where["first[n=1]"] == where["first[n=2]"] != where["second"] == where["third"]
        assert where["write"] == where["sort"] != where["second"]


class SiteFaults:
    submit = ""  # the scheduler's commands
    cancel = ""

    def test_a_killed_controller_costs_no_work(self, project, site):
        project.workflow(f"""
            wf.job("early", output="a", shell={gated(project, "early") + "; echo 1 > a"!r})
            wf.job("late", output="b", shell={gated(project, "late") + "; echo 2 > b"!r})
            wf.job("both", input=["a", "b"], output="c", shell="cat a b | tee c")
        """)
        first = project.start(*site)
        await_events(project, "start early", "start late")
        first.kill()
        project.write("early.go")
        await_events(project, "end early")
        second = project.start(*site)
        await_job(project, "early", state="done")
        project.write("late.go")
        second.finish(seconds=PATIENCE)
        assert ran_once(project, "early", "late")
        assert project.read("c") == project.jobyard("logs", "both").stdout == "1\n2\n"

    def test_a_controller_killed_before_it_learns_the_id_finds_the_job(self, project, site):
        project.workflow(f"wf.job('only', shell={gated(project, 'only')!r})")
        stall = 'for _ in $(seq 600); do [ ! -e "$here/killed" ] || break; sleep 0.3; done'
        wrap(project, self.submit, f'real "$@" || exit; touch "$here/queued"; {stall}')
        first = project.start(*site)
        until((project / "queued").exists, PATIENCE)
        first.kill()
        project.write("killed")
        assert project.jobs()["only"]["native_id"] is None
        second = project.start(*site)
        await_job(project, "only", state="running")
        project.write("only.go")
        second.finish(seconds=PATIENCE)
        assert ran_once(project, "only")
        assert calls(project, self.submit) == 1

    def test_a_job_cancelled_behind_our_back_is_not_retried(self, project, site):
        project.workflow(f"""
            wf.job("victim", shell={gated(project, "victim")!r}, retries=2)
            wf.job("child", shell="true", after=["victim"])
        """)
        run = project.start(*site)
        await_events(project, "start victim")
        native_id = await_job(project, "victim")["native_id"]
        subprocess.run([self.cancel, native_id], check=True, env=project.env)
        run.finish(1, PATIENCE)
        assert project.states() == {"victim": "cancelled", "child": "waiting"}
        assert causes(project) == ["cancelled"]
        assert project.lines("events") == ["start victim"]

    # The worker keeps the limit itself. The sh worker leaves that to the scheduler.
    @pytest.mark.parametrize("python", [[], ["-o", "python=none"]], ids=["worker", "sh"])
    def test_a_time_limit_is_named(self, project, site, python):
        project.workflow("wf.job('slow', shell='sleep 600', time='3s', max_time='3s')")
        project.run(*site, *python, expect=1, seconds=PATIENCE)
        job = project.jobs()["slow"]
        assert (job["state"], job["cause"], job["attempts"]) == ("held", "out_of_time", 1)
