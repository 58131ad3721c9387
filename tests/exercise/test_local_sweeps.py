"""`jobyard exercise` on this machine. tests/clusters has it on real schedulers."""

import os
import shutil
import signal
import subprocess
from importlib import resources
from xml.etree import ElementTree

import pytest
from support.project import until
from support.sweeps import standings, statuses, sweep

HERE = os.uname().nodename


def sweeps(project):
    return sorted(path.name for path in (project / "working").iterdir())


def by_test(report):
    return {test: status for (_, test), status in statuses(report).items()}


def test_built_in_tests_pass_here_and_each_notices_its_fault(project):
    project.write("tests/unrelated/clean-up.sh", "touch ../../../../ran")
    first = sweep(project)
    names = "cpu", "memory", "scratch", "shared", "transfer", "clock", "software"
    assert statuses(first) == {(HERE, name): "pass" for name in names}

    for name, script in {
        "awk": "echo 7",
        "date": "echo 1000000000",
        "cp": 'echo other >"$2"',
        "cat": "exit 1",
    }.items():
        project.write(f"bin/{name}", f"#!/bin/sh\n{script}\n")
        (project / "bin" / name).chmod(0o755)
    project.env["PATH"] = f"{project / 'bin'}:{project.env['PATH']}"
    second = sweep(project, "--require", "tar,no-such-tool", expect=1)
    reasons = {cell["test"]: cell["reason"] for cell in second["results"]}
    for test, words in {
        "cpu": "wrong result",
        "memory": "did not come back",
        "scratch": "read back wrong",
        "transfer": "came back damaged",
        "clock": "behind the file server's",
        "software": "there is no no-such-tool",
    }.items():
        assert words in reasons.pop(test)
    assert not reasons, "where no node shares our files, that is no fault"
    assert second["previous"] == first["sweep"] != second["sweep"]
    assert [(c["before"], c["after"]) for c in second["changes"]] == [("pass", "fail")] * 6
    assert {(rate["passed"], rate["sweeps"]) for rate in second["pass_rates"]} == {(1, 2)}
    assert not standings(project), "no other node passed, so the tests may be at fault"
    table = project.jobyard("exercise", "--last", expect=1).stdout
    assert "cpu: pass -> fail" in table and "cpu: 1 of 2" in table


def test_folders_give_every_status_in_every_format(project):
    project.write("t/good/a.sub", "executable = /bin/cat\narguments = data\nqueue\n")
    project.write("t/good/helper.sh")
    project.write("t/good/data", "fine")
    project.write("t/bad/a.sh", "#!/bin/sh\nprintf '<&\\033[1m\\001\"no\"\\n'; exit 3\n")
    project.write("t/slow é/a.sh", "#!/bin/sh\nsleep 60\n")
    project.write("t/lacks/a.sub", "executable = /bin/true\ntransfer_input_files = x.h5\nqueue\n")
    project.write("t/held/a.sub", "executable = /bin/true\ntransfer_output_files = x\nqueue\n")
    project.write("t/huge/a.sub", "executable = /bin/true\nhold = true\nqueue\n")
    report = sweep(project, "-t", "t", "--max-running", "5s", expect=1)
    expected = {"good": "pass", "bad": "fail", "slow é": "timeout", "lacks": "error"}
    assert by_test(report) == expected | {"held": "fail", "huge": "unreached"}
    reasons = {cell["test"]: cell["reason"] for cell in report["results"]}
    assert reasons["lacks"] == "its input x.h5 is missing" and "exit code 3" in reasons["bad"]
    assert "could not be transferred" in reasons["held"] and reasons["huge"] == "hold = true"

    junit = project.jobyard("exercise", "--last", "--format", "JUnit", expect=1).stdout
    suites = ElementTree.fromstring(junit)
    assert [suites.get(name) for name in ("tests", "failures", "errors")] == ["6", "4", "1"]
    assert suites.find(".//testcase[@name='bad']/system-out").text.startswith('<& "no"')
    metrics = project.jobyard("exercise", "--last", "--format", "prometheus", expect=1).stdout
    assert f'_passed{{site="local",resource="{HERE}",test="good"}} 1\n' in metrics
    assert 'test="slow é",status="timeout"} 1\n' in metrics


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"a.sub": "", "b.sub": ""}, "exactly one .sub file or one batch script"),
        ({"notes": ""}, "this has none"),
        ({"a.sub": "executable = /bin/true\nwhat\nqueue\n"}, "tests/zz/a.sub:2"),
        ({"a.sub": "executable = /bin/true\nrequest_cpus = 9999\nqueue\n"}, "can never start"),
    ],
)
def test_a_malformed_test_stops_all_before_any_runs(project, files, words):
    project.write(
        "tests/aa/a.sub", f"executable = /bin/touch\narguments = {project / 'ran'}\nqueue"
    )
    for name, text in files.items():
        project.write(f"tests/zz/{name}", text)
    assert words in project.jobyard("exercise", expect=2).stderr
    assert not (project / "ran").exists() and not list(project.path.glob("working/*"))


def test_a_sweep_is_not_flushed_while_live_and_resumes_after_a_crash(project):
    body = f"#!/bin/sh\ncd {project.path}\necho NAME >>starts\n"
    project.write("t/a/a.sh", body.replace("NAME", "a") + "exit 1\n")
    project.write("t/b/b.sh", body.replace("NAME", "b") + "until [ -e go ]; do sleep .1; done\n")
    for old in "2019-12-31_23-59", "2020-01-01_00-00", "2020-06-01_00-00_2":
        project.write(f"working/{old}/resource_list.txt")
    project.write("working/2019-01-01_00-00/thesis.tex")
    (project / "working/2018-01-01_00-00").symlink_to("2020-01-01_00-00")
    others = ["2018-01-01_00-00", "2019-01-01_00-00"]

    run = project.start("-t", "t", "-d", "2020", command="exercise")
    until(lambda: "failed a[" in run.text and "b" in project.lines("starts"))
    *old, ours = sweeps(project)
    assert old == [*others, "2020-01-01_00-00", "2020-06-01_00-00_2"]
    assert f"Kept {ours}" in project.jobyard("exercise", "-f", "-b").stderr
    run.kill()
    assert f"Kept {ours}" in project.jobyard("exercise", "-d", "9999-1", "-b").stderr

    project.write("go")
    report = sweep(project, "-t", "t", expect=1)
    assert report["sweep"] == ours and by_test(report) == {"a": "fail", "b": "pass"}
    assert sorted(project.lines("starts")) == ["a", "b"]

    (project / "go").unlink()
    run = project.start("b", "-t", "t", "-f", command="exercise")
    until(lambda: project.lines("starts").count("b") == 2)
    run.signal(signal.SIGINT)
    assert "unreached: interrupted" in run.finish(130)
    assert sweeps(project)[:-1] == others


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("cpuu", "Did you mean 'cpu'"),
        ("-r 5", "not a fraction"),
        ("-d 2020-13", "not a date"),
        ("--max-idle soon", "--max-idle: 'soon' is not a duration"),
        ("--on workers", "has only pilots"),
    ],
)
def test_bad_usage(project, arguments, words):
    assert words in project.jobyard("exercise", *arguments.split(), expect=2).stderr


@pytest.mark.parametrize("check", ["memory", "scratch", "transfer", "clock"])
def test_a_missing_tool_is_named_and_not_taken_for_broken_hardware(tmp_path, check):
    for tool in "awk", "cut", "date", "dd", "mktemp":
        (tmp_path / tool).symlink_to(shutil.which(tool))
    script = resources.files("jobyard.exercise") / "checks.sh"
    done = subprocess.run(
        ["/bin/sh", script, check, "5"], cwd=tmp_path, env={"PATH": tmp_path}, capture_output=True
    )
    assert done.returncode == 1
    assert done.stdout in (b"there is no sha256sum\n", b"there is no stat\n")


def test_a_sweep_can_be_left_and_any_can_be_shown_by_its_time(project):
    project.write("t/a/a.sh", f"#!/bin/sh\nuntil [ -e {project / 'go'} ]; do sleep .1; done\n")
    earlier = sweep(project, "software")["sweep"]
    said = project.jobyard("exercise", "-t", "t", "-q", "--detach").stdout
    left = sweeps(project)[-1]
    assert f"`jobyard exercise --show {left}`" in said
    early = sweep(project, "--show", left, expect=1)
    assert not early["finished"] and "it is still" in early["results"][0]["reason"]
    project.write("go")
    until((project / "working" / left / "result.json").exists)
    assert by_test(sweep(project, "--show", left[:4])) == {"a": "pass"}
    assert by_test(sweep(project, "--show", earlier)) == {"software": "pass"}
    assert left in project.jobyard("exercise", "--show", "2001-2", expect=2).text
    assert "not a time" in project.jobyard("exercise", "--show", "noon", expect=2).text
