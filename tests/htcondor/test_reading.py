"""Both parsers, in this process. tests/clusters compares what they give with HTCondor."""

import codecs
import sys
from random import Random

import pytest
from support.htcondor_cases import CASES

from jobyard.formats.htcondor import classads, reading, submit
from jobyard.formats.load import load
from jobyard.model.errors import JobyardError
from jobyard.model.job import Setting
from jobyard.model.policy import PeriodicStatus
from jobyard.model.records import Source
from jobyard.plan.resolve import resolve

pytest.importorskip("classad2")
ECHO = "executable = /bin/echo\n"
NOOP = "JOB A x NOOP\n"
DOUBLING = "".join(f"a{n} = $(a{n + 1})$(a{n + 1})\n" for n in range(40)) + "a40 = x\n"


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def jobs_of(name, text):
    with open(name, "wb") as file:
        file.write(text if isinstance(text, bytes) else text.encode())
    return resolve(load(Source(name))).jobs


@pytest.mark.parametrize(
    ("text", "place", "words"),
    [
        ("arguments = 1", "", "no `queue`"),
        ("executable =\nqueue", ":3", "no executable"),
        ("executable = absent\nqueue", ":3", "no file 'absent'"),
        ("initialdir = absent\nqueue", ":3", "no folder 'absent'"),
        ("what is this\nqueue", ":2", "neither"),
        ('arguments = a "b"\nqueue', ":2", "double quote"),
        ('arguments = "a \'b"\nqueue', ":2", "never closed"),
        ("environment = A\nqueue", ":2", "sets no variable"),
        ("transfer_output_remaps = a\nqueue", ":2", "renamings"),
        ("use template : Slurm\nqueue", ":2", "needs a template"),
        ("kill_sig = SIGNONE\nqueue", ":2", "not a signal"),
        ("universe = docker\nqueue", ":3", "needs an image"),
        ("container_image = absent.sif\nqueue", ":2", "no image"),
        ("universe = grid\nqueue", ":2", "cannot do 'grid'"),
        ("request_memory = 2 lots\nqueue", ":2", "not a ClassAd"),
        ("request_cpus = -1\nqueue", ":2", "not an amount"),
        ("periodic_hold = a +\nqueue", ":2", "not a ClassAd"),
        ("periodic_hold = " + "(" * 500 + "\nqueue", ":2", "nested"),
        ("+A = B + B\n+B = A\nperiodic_hold = A\nqueue", ":4", "refers to itself"),
        ("periodic_hold = [a = b + b; b = 1].a\nqueue", ":2", "no records"),
        ("output = $$(Name)\nqueue", ":2", "before a machine"),
        ("arguments = $INT(1,%99999d)\nqueue", ":2", "not a format"),
        ("a = $(b)\nb = $(a)\narguments = $(a)\nqueue", ":4", "by way of itself"),
        ("arguments = $(a0)\n" + DOUBLING + "queue", ":2", "grows past"),
        ("a = x\n" + "a = $(a)$(a)\n" * 99 + "queue", ":22", "grows past"),
        ("arguments = " + "$(" * 9999 + "\nqueue", ":2", "nested"),
        ("queue 999999999999", ":2", "over 500,000 jobs"),
        ("queue 400000 in a b", ":2", "over 500,000 jobs"),
        ("queue many", ":2", "not a number"),
        ("queue in (\na", ":2", "never ends"),
        ("queue from /dev/zero", ":2", "no file"),
        ("queue from false |", ":2", "failed"),
        ("queue from yes |", None, "larger than"),
        ("include : job.sub", ":2", "includes itself"),
        ("include command : cat job.sub", None, "includes itself"),
        ("if true\nqueue", ":2", "never ends"),
        ("else", ":2", "has no `if`"),
        ("error : not $(OPSYS:x)!", ":2", "not LINUX!"),
    ],
    ids=lambda value: str(value)[:25],
)
def test_a_bad_submit_file(text, place, words):
    with pytest.raises(JobyardError) as caught:
        jobs_of("job.sub", ECHO + text)
    assert words in caught.value.problem and caught.value.remedy
    assert place is None or caught.value.place == f"job.sub{place}"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("JOBS B x", "Did you mean 'JOB'"),
        ("JOB B", "JOB name file"),
        ("JOB A x NOOP", "defined twice"),
        ("JOB B absent.sub", "no file 'absent.sub'"),
        ("JOB B {", "never ends"),
        ("PARENT A CHILD a", "Did you mean 'A'"),
        ("PARENT A", "CHILD node"),
        ("VARS A x=1", 'name="value"'),
        ("RETRY A -1", "RETRY node count"),
        ("SCRIPT AFTER A x", "PRE|POST"),
        ("PROVISIONER P x", "cannot run a DAG with PROVISIONER"),
        ("SERVICE S x", "cannot run a DAG with SERVICE"),
        ("SCRIPT HOLD A x", "cannot run a DAG with SCRIPT HOLD"),
        ("SCRIPT POST A x $FUTILE_COUNT", "cannot run a DAG with $FUTILE_COUNT"),
        ("ENV SET A=1", "Export those variables"),
        ("SUBDAG EXTERNAL S x\nCATEGORY ALL_NODES c\nMAXJOBS c 1", "cannot count a SUBDAG"),
        ("INCLUDE flow.dag", "includes itself"),
        ("SPLICE S flow.dag", "includes itself"),
        ("SUBDAG EXTERNAL S flow.dag", "SUBDAG of itself"),
    ],
)
def test_a_bad_dag(text, words):
    with pytest.raises(JobyardError) as caught:
        jobs_of("flow.dag", NOOP + text)
    assert words in str(caught.value) and caught.value.place == "flow.dag:2"


@pytest.mark.parametrize(
    ("ending", "line"),
    [
        ("sub", "include : {next}"),
        ("dag", "INCLUDE {next}"),
        ("dag", "SPLICE {name} {next}"),
        ("dag", "SUBDAG EXTERNAL {name} {next}"),
    ],
)
def test_files_that_double_at_each_level_are_refused(tmp_path, monkeypatch, ending, line):
    monkeypatch.setattr(reading, "_MOST_WORK", 2_000_000)
    for level in range(40):
        lines = (line.format(name=name, next=f"{level + 1}.{ending}") for name in "ab")
        (tmp_path / f"{level}.{ending}").write_text("\n".join(lines))
    (tmp_path / f"40.{ending}").touch()
    with pytest.raises(JobyardError, match="expand too far"):
        load(Source(f"0.{ending}"))


def test_any_damage_gives_jobs_or_an_error(tmp_path, monkeypatch):
    random, outcomes = Random(8), set()
    scraps = [*"$(){}[]\"'\\=,:#@+ \n", "$(", "$INT(", "$$(", "-1", "9" * 30, "queue ", "é", "%"]
    for case in CASES.values():
        text = case.files[case.main][0]
        if "|" in text or "command" in text:  # damage must not choose what is run
            continue
        case.write(tmp_path / case.name)
        monkeypatch.chdir(tmp_path / case.name)
        for _ in range(25):
            start = random.randrange(len(text))
            damaged = text[:start] + random.choice(scraps) + text[start + random.randrange(6) :]
            try:
                for job in jobs_of(case.main, damaged):
                    job.rule.command(job, Setting(job.rule.resources))
                outcomes.add("jobs")
            except JobyardError as error:
                outcomes.add("placed" if error.place else str(error))
    assert outcomes == {"jobs", "placed"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(tmp_path, encoding):
    def saved(text):
        return codecs.encode(text.replace("\n", " \r\n\r\n"), encoding)

    (tmp_path / "list").write_bytes(saved("é\nb\n"))
    (tmp_path / "job.sub").write_bytes(saved(ECHO + "ARGUMENTS=$(x)\nQUEUE X FROM list"))
    jobs = jobs_of("flow.dag", saved("job A job.sub"))
    assert [job.rule.program.arguments for job in jobs[:2]] == [["é"], ["b"]]


def test_the_content_decides_where_the_name_misleads():
    assert [job.id for job in jobs_of("submit", ECHO + "Queue 2")] == ["submit[0]", "submit[1]"]
    assert [job.id for job in jobs_of("flow.submit", NOOP)] == ["A"]
    (job,) = jobs_of("job.sub", "#!/bin/sh\n#SBATCH -c 3\ntrue")
    assert job.rule.resources.cores == 3


def test_requests_priorities_and_limits():
    (job,) = jobs_of(
        "job.sub",
        ECHO + "RequestCpus = 1 + 1\nrequest_memory = 1.5GB\nrequest_gpus = 1\npriority = 3\n"
        "allowed_execute_duration = 60\nmax_materialize = 2\nqueue",
    )
    asked = job.rule.resources
    assert (asked.cores, asked.memory, asked.gpus, asked.time) == (2, 1536 << 20, 1, 60)
    assert (job.rule.priority, asked.named) == (3, (("jobs:job", 1),))
    text = "request_memory = ifThenElse(MemoryUsage =!= undefined, MemoryUsage * 2, 300)\nqueue"
    assert jobs_of("job.sub", ECHO + text)[0].rule.resources.memory == 300 << 20


def test_a_periodic_expression_says_when_it_will_hold():
    text = "periodic_release = HoldReasonCode == 13 && time() - EnteredCurrentStatus > 3600 * 2\n"
    (clause,) = jobs_of("job.sub", f"{ECHO}{text}queue")[0].rule.policy["periodic"]
    assert clause.limit(PeriodicStatus("held", 1000.0, 1, None, 213)) == 7201
    assert clause.limit(PeriodicStatus("held", 1000.0, 1, None, 1)) is None
    text = "periodic_remove = RemoteWallClockTime - CumulativeSuspensionTime > 60\nqueue"
    _, running, _ = jobs_of("job.sub", ECHO + text)[0].rule.policy["periodic"]
    assert running.limit(PeriodicStatus("running", 1000.0, 1, None, None)) == 61
    assert classads.Expression("1+" * 4000 + "1").value({}) in (None, 4001)  # too deep for it


def test_random_values_are_the_same_at_each_load():
    text = ECHO + "arguments = $RANDOM_INTEGER(1,999999) $RANDOM_CHOICE(a,b)\nqueue 20"
    first, second = ([j.rule.program.arguments for j in jobs_of("job.sub", text)] for _ in "12")
    assert first == second and len({one[0] for one in first}) == 20
    assert {one[1] for one in first} == {"a", "b"}


def test_other_commands_are_passed_on_or_warned_of_once(tmp_path, capsys):
    (tmp_path / "job.sub").write_text(
        ECHO + "n = 5\nrank = Memory\n+Seed = $(n)$(Process)\nrequirements = A\nqueue 2"
    )
    jobs = submit.load("job.sub", attributes={"Mine": '"x"'}, requirements="B").jobs
    assert jobs[1].rule.fit_site("htcondor", {"requirements": "C", "extra": ("a = 1",)}) == {
        "requirements": "(C) && ((A) && (B))",
        "extra": ["a = 1", "rank = Memory", "MY.Seed = 51", 'MY.Mine = "x"'],
    }
    assert jobs[0].rule.name != jobs[1].rule.name and not capsys.readouterr().err
    assert [job.rule.fit_site("slurm", {}) for job in jobs] == [None, None]
    (warning,) = capsys.readouterr().err.splitlines()
    assert "job.sub:3" in warning and warning.endswith("rank, +Seed, requirements, +Mine")


def refusal(text, backend):
    (job,) = jobs_of("job.sub", f"{ECHO}{text}\nqueue")
    job.rule.fit_site(backend, {"requirements": "", "extra": ()})
    try:
        job.rule.command(job, Setting(job.rule.resources))
    except JobyardError as error:
        assert error.place in ("job.sub:2", "job.sub:3") and error.remedy
        return error.problem


@pytest.mark.parametrize(
    ("text", "here", "on_htcondor"),
    [
        ("transfer_output_remaps = a=s3://b/c", "can upload", None),
        ("output = osdf:///a/out", "can upload", None),
        ("transfer_input_files = s3://b/c", "can fetch", None),
        ("container_image = osdf:///a/image.sif", "can fetch the image", None),
        ("arguments = $$(Name)", "before a machine", None),
        ("kill_sig = 10\ncheckpoint_exit_code = 85", "SIGUSR1", None),
        ("cron_hour = 3", "`cron_hour`", None),
        ("+WantIOProxy = true", "`+WantIOProxy`", None),
        ("x509userproxy = proxy\narguments = $(x509userproxy)", "only", None),
        ("output = out.$$(Name:here)", None, "before a machine"),
        ('+TransferOutput = ""', "sets an attribute", "sets an attribute"),
        ("transfer_output = false", "cannot carry out", "cannot carry out"),
        ("java_vm_args = -Xmx1g", "cannot carry out", "cannot carry out"),
        ("output_destination = s3://b/c", "can upload", "which files"),
        ("transfer_input_files = osdf:///a.tar?pack=auto", "unpacks", "unpacks"),
        ("when_to_transfer_output = ON_EXIT_OR_EVICT\noutput = s3://b/c", "upload", "also upload"),
        ("periodic_hold = DiskUsage > 9", "uses DiskUsage", "uses DiskUsage"),
        ("periodic_release = MemoryUsage < 9", "uses MemoryUsage", "uses MemoryUsage"),
        ("use_x509userproxy = false\ntransfer_output = true\nkill_sig = SIGINT", None, None),
        ("manifest = list.txt\narguments = $(manifest)", None, None),
    ],
)
def test_what_a_site_cannot_carry_out_is_refused(text, here, on_htcondor):
    for backend, words in ("local", here), ("htcondor", on_htcondor):
        problem = refusal(text, backend)
        assert (problem is None) if words is None else (words in problem)


def test_a_file_chosen_for_this_platform_needs_a_machine_like_it():
    (job,) = jobs_of("job.sub", ECHO + "transfer_input_files = lib.$$(OpSys)\nqueue")
    options = job.rule.fit_site("htcondor", {"requirements": "", "extra": ()})
    assert options["requirements"] == f'(TARGET.OpSys == "{classads.MACHINE["OpSys"]}")'


def test_dagman_settings_and_rescue_files_that_would_change_the_run_are_refused(tmp_path, capsys):
    text = NOOP + "CONFIG settings\nENV GET HOME\nDOT a.dot"
    (tmp_path / "settings").write_text("DAGMAN_MAX_JOBS_IDLE = 5\n")
    assert len(jobs_of("flow.dag", text)) == 1
    assert len(capsys.readouterr().err.splitlines()) == 2
    (tmp_path / "settings").write_text("DAGMAN_MAX_POST_SCRIPTS = 1\n")
    with pytest.raises(JobyardError, match=r"settings:1: .*\n.*--resource dag_scripts=N"):
        jobs_of("flow.dag", text)
    (tmp_path / "flow.dag.rescue001").write_text("DONE B\n")
    with pytest.raises(JobyardError, match="rescue001:1: the DAG has no node 'B'"):
        jobs_of("flow.dag", NOOP)


def test_the_limit_of_a_dag_holds_within_its_subdags(tmp_path):
    (tmp_path / "settings").write_text("DAGMAN_MAX_JOBS_SUBMITTED = 2\n")
    (tmp_path / "inner.dag").write_text(f"JOB A {{\n{ECHO}}}\n")
    jobs = {
        job.id: job for job in jobs_of("flow.dag", "CONFIG settings\nSUBDAG EXTERNAL S inner.dag")
    }
    assert jobs["S+A"].rule.resources.named == (("dag_jobs", 1),)


def test_only_expressions_need_the_extra(monkeypatch):
    classads._parse.cache_clear()
    monkeypatch.setitem(sys.modules, "classad2", None)
    assert len(jobs_of("job.sub", ECHO + "request_memory = 1G\nmax_retries = 2\nqueue 2")) == 2
    with pytest.raises(JobyardError, match="`htcondor` extra"):
        jobs_of("job.sub", ECHO + "on_exit_hold = ExitCode > 1\nqueue")


def test_two_wide_layers_are_joined_through_one_job():
    tops, bottoms = ([f"{layer}{n}" for n in range(100)] for layer in "tb")
    nodes = "".join(f"JOB {name} x NOOP\n" for name in tops + bottoms)
    jobs = jobs_of("flow.dag", f"{nodes}PARENT {' '.join(tops)} CHILD {' '.join(bottoms)}")
    assert sum(len(job.parents) for job in jobs) == 200
    assert {job.id for job in jobs[-1].parents[0].parents} == set(tops)
