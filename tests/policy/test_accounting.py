"""`jobyard history`, and `record=`."""

import csv
import json
import os
import signal
import sys
import time

import psutil
import pytest
from support.endings import GATED, column, hog
from support.project import Project, until

MIB = 1 << 20
BURN = f"{sys.executable} -S -c 'import time\nwhile time.process_time() < 0.3: pass'"


@pytest.fixture(scope="module")
def past(tmp_path_factory):
    """Two runs, for tests that only read."""
    project = Project(tmp_path_factory.mktemp("past").resolve())
    project.workflow(f"""
        wf.rule("fit", output="fit/{{n}}", cores=2, memory="1G", time="9h",
                shell={f"{BURN}; {hog(100)}; touch {{output}}"!r})
        wf.job("flaky", cores=2, retries=1, shell="sleep 0.1; [ {{attempt}} = 2 ]")
        wf.job("=sum", shell="kill $$")
        wf.target("fit/1", "fit/2")
    """)
    project.run("-k", "-j2", "--memory=2G", expect=1)
    project.run("-k", "-j2", "--memory=2G", expect=1)
    yield project
    project.close()


def test_an_attempt_accounts_for_its_whole_tree(past):
    [attempt] = past.history("fit[n=1]")
    assert attempt["node"] == os.uname().nodename
    assert attempt["cpu"] >= 0.3 and attempt["wall"] >= 0.3
    assert 100 * MIB < attempt["peak_memory"] < 200 * MIB
    assert attempt["ended"] - attempt["started"] == pytest.approx(attempt["wall"], abs=0.01)


def test_a_stopped_attempt_accounts_for_children_that_outlive_its_shell(project):
    project.write("slow.sh", f"trap 'sleep 0.1; exit' TERM; {BURN}; touch burnt; sleep 600 & wait")
    project.workflow('wf.job("slow", shell="bash slow.sh; true")')
    run = project.start()
    until((project / "burnt").exists)
    run.signal(signal.SIGINT)
    run.finish(expect=130)
    [attempt] = project.history()
    assert 0.3 <= attempt["cpu"] < 0.6


def test_a_success_is_committed_and_a_failure_wasted(past):
    failed, done = past.history("flaky")
    assert (failed["committed"], failed["wasted"]) == (0, failed["wall"])
    assert (done["committed"], done["wasted"]) == (done["wall"], 0)
    assert failed["wasted_core_seconds"] == pytest.approx(2 * failed["wall"])
    assert done["committed_core_seconds"] == pytest.approx(2 * done["wall"])


def test_filters(past):
    def jobs(*filters):
        return sorted(column(past.history(*filters), "job"))

    assert jobs("fit") == jobs("*[n=?]") == ["fit[n=1]", "fit[n=2]"]
    assert jobs("--failed") == ["=sum", "=sum", "flaky"]
    assert jobs("--cause=exit_code", "--since=1h", "--node", os.uname().nodename) == ["flaky"]
    assert jobs("--last") == ["=sum"]
    assert jobs("--node=elsewhere") == jobs("--since=2099-01-01") == []
    assert "--since" in past.jobyard("history", "--since=lately", expect=2).stderr


def test_the_table_and_csv(past):
    header, *rows = past.jobyard("history", "flaky").stdout.lower().splitlines()
    assert header.split()[:2] == ["job", "attempt"]
    assert "exit_code 1" in rows[0] and "success" in rows[1]
    table = list(csv.DictReader(past.jobyard("history", "--csv").stdout.splitlines(True)))
    attempts = past.history()
    assert [list(row) for row in table] == [list(attempt) for attempt in attempts]
    assert column(table, "command") == column(attempts, "command")
    assert "'=sum" in column(table, "job")  # a spreadsheet must not evaluate it


def test_tables_fit_a_narrow_terminal_by_dropping_columns(past, monkeypatch):
    monkeypatch.setitem(past.env, "COLUMNS", "80")
    assert max(map(len, past.jobyard("history", "--summary").stdout.splitlines())) <= 80
    monkeypatch.setitem(past.env, "COLUMNS", "60")
    header, *rows, note = past.jobyard("history").stdout.splitlines()
    assert max(map(len, [header, *rows])) <= 60 and len(rows) == len(past.history())
    assert "cause" in header and "wasted" not in header and note.startswith("No room for wasted")


def test_the_summary_sets_use_against_requests_and_suggests_better_ones(past):
    rules = {rule["rule"]: rule for rule in past.json("history", "--summary")["rules"]}
    fit = rules["fit"]
    assert (fit["done"], fit["cores"], fit["memory"], fit["time"]) == (2, 2, 1 << 30, 9 * 3600)
    assert (fit["suggested_cores"], fit["suggested_time"]) == (1, 60)
    assert fit["peak_memory"] < fit["suggested_memory"] < 2 * fit["peak_memory"]
    assert rules["flaky"]["wasted"] > 0 and rules["=sum"]["suggested_cores"] is None
    suggestion = f'cores=1, memory="{fit["suggested_memory"] // MIB}M", time="1m"'
    assert suggestion in past.jobyard("history", "--summary").stdout
    assert len(past.jobyard("history", "--summary", "--csv").stdout.splitlines()) == 4


def test_a_suggestion_covers_a_job_that_ran_out(project):
    project.workflow(f"""
        wf.rule("fit", output="{{mb}}.out", memory="100M", max_memory="100M", enforce_memory=True,
                shell={hog("{wildcards.mb}") + "; touch {output}"!r})
        wf.target("1.out", "200.out")
    """)
    project.run(expect=1)
    assert project.json("history", "--summary")["rules"][0]["suggested_memory"] > 100 * MIB


def test_suspension_is_neither_committed_nor_counted_against_the_time_limit(project):
    project.workflow("""wf.job("nap", time="2s", shell="echo $$ > pid; kill -STOP $$")""")
    run = project.start()
    job = psutil.Process(int(until(lambda: project.lines("pid"))[0]))
    until(lambda: job.status() == psutil.STATUS_STOPPED)
    time.sleep(2.5)
    job.send_signal(signal.SIGCONT)
    run.finish()
    [attempt] = project.history()
    assert attempt["suspended"] > 1.5
    assert attempt["committed"] == pytest.approx(attempt["wall"] - attempt["suspended"], abs=0.01)


def test_a_running_attempt_is_listed_without_a_cause(project):
    project.workflow(f'wf.job("long", shell={GATED!r})')
    project.start()
    until(lambda: column(project.history(), "state", "cause") == [("running", None)])
    assert project.json("history", "--summary") == {"rules": []}


def test_the_final_record_goes_to_the_users_file(project):
    project.workflow("""
        wf.rule("fit", output="{n}.out", record="records/{n}.json", retries=1,
                shell="touch {output}; exit {wildcards.n}")
        wf.job("held", shell="false", on_failure="hold", record="records/held.json")
        wf.target("0.out", "3.out")
    """)
    project.run("-k", expect=1)
    assert sorted(os.listdir(project / "records")) == ["0.json", "3.json"]
    for n in 0, 3:
        assert json.loads(project.read(f"records/{n}.json")) == project.history(f"fit[n={n}]")[-1]


def test_a_record_that_cannot_be_written_fails_no_job(project):
    project.write("records")
    project.workflow('wf.job("fine", shell="true", record="records/fine.json")')
    assert "records" in project.run().stderr
    assert project.states() == {"fine": "done"}


def test_a_job_that_ends_without_an_attempt_has_a_record_too(project):
    project.workflow("""
        wf.job("held", shell="false", on_failure="hold", record="held.json")
        wf.job("waiting", shell="true", after="held", record="waiting.json")
        wf.job("missed", shell="true", record="missed.json", not_before=0, start_window=1,
               on_exit={"missed_start": "fail"})
    """)
    project.run("-k", expect=1)
    project.jobyard("cancel", "--all", "--reason=given up")
    records = [json.loads(project.read(f"{job}.json")) for job in ("held", "waiting", "missed")]
    assert column(records, "state", "cause", "attempt") == [
        ("cancelled", "cancelled", 1),
        ("cancelled", "cancelled", 0),
        ("failed", "missed_start", 0),
    ]
    assert records[0]["detail"] == "given up"
