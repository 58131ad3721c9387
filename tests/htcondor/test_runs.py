"""What a run of these files has that HTCondor has not, or keeps elsewhere than in its results."""

import os
import subprocess
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from threading import Thread

import pytest
from support.htcondor_cases import CASES, results, run_case
from support.project import Project, until
from support.servers import MailServer

from jobyard.formats.htcondor import submit
from jobyard.formats.htcondor.starter import LIBRARY
from jobyard.model.job import Setting

os.environ.setdefault("CONDOR_CONFIG", os.devnull)
htcondor = pytest.importorskip("htcondor2")


def shell(words, more=""):
    return f"executable = /bin/sh\narguments = \"-c '{words}'\"\n{more}\nqueue\n"


@pytest.mark.parametrize(
    ("name", "file", "text"),
    [
        ("new_files_return", "edited", "text\nmore\n"),
        ("scripts", "a/notes.A", "pre A 0 0\npost A 3 0\n"),
        ("pre_skip", "runs", "pre\n"),
        ("retry_repeats_scripts", "notes", "pre 0 1\npre 1 1\npost 1 2 0\npre 2 1\npost 2 2 0\n"),
        ("written_at_run_time", "A.y", "y\n"),
        ("subdag_resumes", "deep/A", "run\n"),
        ("subdag_loops", "runs", "run\nrun\n"),
    ],
    ids=lambda value: value.split("\n")[0],
)
def test_a_second_run_has_nothing_to_do(project, name, file, text):
    case = CASES[name]
    assert run_case(case, project).status == 0
    assert project.read(file) == text
    before = results(project.path)
    assert "Nothing to do" in project.run(case.main).text
    assert results(project.path) == before


@pytest.mark.parametrize(
    "lines",
    [
        "executable = show\ngetenv = true",
        "executable = /bin/sh\narguments = show.sh\ngetenv = !OTHER",
        "shell = echo $LR\ngetenv = true",
        "executable = /bin/sh\narguments = hidden\ngetenv = L*, TMPDIR",
        "executable = /bin/echo\narguments = $ENV(LR)",
    ],
)
def test_a_new_value_of_a_variable_that_it_takes_and_names_runs_it_again(project, tmp_path, lines):
    for name in "show", "show.sh", "hidden":
        project.write(name, "#!/bin/sh\necho $LR")
    project.write("job.sub", f"{lines}\noutput = out\nqueue")
    for value in "0.1", "0.2":
        project.env["LR"] = value
        project.run("job.sub")
        assert project.read("out") == f"{value}\n"
    project.env |= {"TMPDIR": str(tmp_path), "OTHER": "1"}
    assert "Nothing to do" in project.run("job.sub").text


def test_what_makes_a_process_run_again(project):
    project.write("copy.sh", "#!/bin/sh\ncat $1")
    for name in "abc":
        project.write(name, name)
    text = "executable = copy.sh\narguments = $(Item)\ntransfer_input_files = $(Item)\n"
    text += "output = $(Item).$(Cluster)\n"
    project.write("job.sub", text + "queue in a b c")
    project.run("job.sub")
    project.write("job.sub", f"# a comment\nrequest_memory = 10\n{text}queue in a b c")
    project.write("a", "changed")
    next(project.path.glob("b.*")).unlink()
    reasons = {job["id"]: job["reason"] for job in project.json("run", "job.sub", "-n")["jobs"]}
    assert reasons.keys() == {"job[0]", "job[1]"}
    assert reasons["job[0]"] == "input a changed" and "is missing" in reasons["job[1]"]


def test_logs_and_mail_for_each_job(project):
    with MailServer() as smtp:
        settings = (f"{name} = {value!r}" for name, value in smtp.smtp_settings.items())
        project.write("jobyard.toml", "\n".join(["[notify]", *settings]))
        more = "log = logs/job.log\nnotification = Error\nnotify_user = me@example.org\n"
        more += "submit_event_notes = note $(Process)\nerror = e$(Process)\nqueue\nlog = other.log"
        project.write("job.sub", shell("echo oops >&2; exit $(Process)", more))
        assert "| oops" in project.run("job.sub", expect=1).text
        (mail,) = smtp.mails
    assert mail["To"] == "me@example.org" and "job[1]" in mail.get_content()
    for number, name in enumerate(["logs/job.log", "other.log"]):
        with htcondor.JobEventLog(str(project / name)) as log:
            submitted, _, ended = log.events(stop_after=0)
        assert submitted["LogNotes"] == f"note {number}"
        assert (ended.proc, ended["ReturnValue"]) == (number, number)


def test_holds_and_removals(project):
    project.write(
        "job.sub",
        shell("echo ran >> runs", "hold = true")
        + shell("exit 1", 'hold = false\non_exit_hold = true\non_exit_hold_reason = "look"')
        + shell("exit 1", "periodic_remove = JobStatus == 5 && HoldReasonCode == 3"),
    )
    assert "exit code 1; look" in project.run("job.sub", expect=1).text
    assert project.states() == {"job[0]": "held", "job[1]": "held", "job[2]": "cancelled"}
    assert project.lines("runs") == []
    project.jobyard("release", "job[0]")
    project.run("job.sub", "job[0]")
    assert project.lines("runs") == ["ran"]


def test_a_failed_node_is_run_again_whole_and_the_final_one_too(project):
    project.write("note.sh", '#!/bin/sh\necho "$@" >> notes')
    project.write("job.sub", shell("echo $(JOB) >> notes; test $(JOB) != B -o -e mended"))
    project.write(
        "flow.dag",
        "JOB A job.sub\nJOB B job.sub\nPARENT A CHILD B\nSCRIPT PRE B note.sh pre\n"
        "FINAL F job.sub\nSCRIPT POST F /usr/bin/test $DAG_STATUS = 0",
    )
    project.run("flow.dag", expect=1)
    assert [project.states()[name] for name in "ABF"] == ["done", "failed", "failed"]
    project.write("mended")
    project.run("flow.dag")
    assert project.lines("notes") == ["A", "pre", "B", "F", "pre", "B", "F"]


def test_an_abort_stops_the_rest_and_a_removed_job_reaches_its_script(project):
    project.write("slow.sub", shell("sleep 600", "periodic_remove = $(gives_up:false)"))
    project.write("post.sh", "#!/bin/sh\necho $1 >> returned; exit 9")
    project.write(
        "flow.dag",
        'JOB A slow.sub\nVARS A gives_up="true"\nSCRIPT POST A post.sh $RETURN\nRETRY A 3\n'
        "ABORT-DAG-ON A 9\nJOB B slow.sub",
    )
    assert "aborts the rest" in project.run("flow.dag", "-j", 2, expect=1).text
    assert project.lines("returned") == ["-1002"] and project.states()["B"] == "cancelled"


def test_a_killed_run_repeats_no_job_or_script(project):
    wait = "echo $(JOB) >> notes; until test -e go; do sleep 0.05; done"
    project.write("wait.sub", shell(wait))
    project.write("note.sh", '#!/bin/sh\necho "$@" >> notes; echo "JOB B wait.sub" > inner.dag')
    project.write(
        "flow.dag",
        "SUBDAG EXTERNAL S inner.dag\nSCRIPT PRE S note.sh pre\nSCRIPT POST S note.sh post $RETURN",
    )
    first = project.start("flow.dag")
    until(lambda: "B" in project.lines("notes"))
    first.kill()
    second = project.start("flow.dag")
    project.write("go")
    second.finish()
    assert project.lines("notes") == ["pre", "B", "post 0"]


def test_a_failed_job_waits_for_its_script_through_a_crash(project):
    project.write("job.sub", shell("echo ran >> notes; exit 3"))
    wait = "until test -e go; do sleep 0.05; done"
    project.write("post.sh", f"#!/bin/sh\ntouch judging; {wait}; echo post $1 >> notes")
    project.write("flow.dag", "JOB A job.sub\nSCRIPT POST A post.sh $RETURN")
    first = project.start("flow.dag")
    until((project / "judging").exists)
    first.kill()
    second = project.start("flow.dag")
    until(lambda: "to run" in second.text)
    project.write("go")
    second.finish()
    assert project.lines("notes") == ["ran", "post 3"]
    assert set(project.states().values()) == {"done"}


def test_a_file_that_is_never_written_fails_only_its_node(project):
    project.write("flow.dag", "JOB A x NOOP\nJOB B absent.sub\nJOB C x NOOP\nPARENT A CHILD B C")
    assert "there is no file 'absent.sub'" in project.run("flow.dag", expect=1).text
    assert project.states() == {"A": "done", "B": "failed", "C": "done"}


def test_awkward_names_stay_text(tmp_path):
    (root := tmp_path / "a=b $(c) 'é'").mkdir()
    project, name = Project(root), "-a  `touch x` *"
    project.write(f"in/{name}", "text")
    project.write("run me.sh", '#!/bin/sh\ncp -- "$1" "$1.copy"')
    project.write(
        "job.sub",
        f"executable = run me.sh\narguments = \"'{name}'\"\ntransfer_input_files = in/{name}\n"
        f"output = {name}.out\nqueue",
    )
    project.run("job.sub")
    assert results(project.path).keys() - {"job.sub", "run me.sh", f"in/{name}"} == {
        f"{name}.copy",
        f"{name}.out",
    }


def test_commands_that_the_test_pool_cannot_check(project):
    """It is too old for some of them, and fetches no URLs."""
    project.write("served/data", "fetched\n")
    project.env["no_proxy"] = "127.0.0.1"
    handler = partial(SimpleHTTPRequestHandler, directory=project / "served")
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        project.write(
            "job.sub",
            f"transfer_input_files = http://127.0.0.1:{server.server_port}/data\n"
            "shell = cp data copy.$(Process); exit $(code)\n"
            "output_directory = kept\nsuccess_exit_code = 3\nmax_retries = 0\n"
            "when_to_transfer_output = ON_SUCCESS\nqueue code in 3 0\nnoop_job = true\nqueue",
        )
        try:
            project.run("job.sub", expect=1)
        finally:
            server.shutdown()
    assert project.states() == {"job[0]": "done", "job[1]": "failed", "job[2]": "done"}
    assert results(project / "kept") == {"copy.0": "fetched\n"}


def test_the_starter_needs_no_bash(project, monkeypatch):
    CASES["new_files_return"].write(project.path)
    monkeypatch.chdir(project.path)
    (job,) = submit.load("job.sub").jobs
    command = job.rule.command(job, Setting(job.rule.resources, scratch="scratch"))
    project.write(command.split("\n")[1][2:], LIBRARY.decode())
    variables = {f"JOBYARD_{name}": "1" for name in ("TOKEN", "CORES", "MEMORY_MB")}
    subprocess.run(["sh", "-euc", command], env=project.env | variables, check=True)
    assert project.read("results/deep/renamed") == "1\n" and not (project / "same").exists()


def test_macros_from_the_command_line_and_the_words_of_a_failure(project):
    text = shell("echo $(word); exit 1", "word = own\noutput = out.$(Process)")
    project.write("job.sub", text.replace("queue", "queue $(n)"))
    told = project.run("job.sub", "--set", "n=2", "--set", "word=given", expect=1).text
    assert project.read("out.1") == "given\n"
    assert "  command: /bin/sh -c 'echo given; exit 1'\n  output" in told
    assert "| given" in told


def test_the_scratch_folder_can_be_named_before_it_exists(project):
    more = 'environment = "HOME=$$(CondorScratchDir)/h"\nshould_transfer_files = yes'
    project.write("job.sub", shell("test $HOME = $PWD/h -a $PWD = $$(CondorScratchDir)", more))
    project.run("job.sub")


def test_a_failure_that_is_accepted_on_a_retry_stays_accepted(project):
    project.write("job.sub", shell("exit $(RETRY)").replace("queue", "queue 2"))
    project.write("flow.dag", "JOB A job.sub\nSCRIPT POST A /usr/bin/test $RETRY = 1\nRETRY A 1")
    assert "done A[1] (A succeeded without it)" in project.run("flow.dag", "-v").text
    assert "Nothing to do" in project.run("flow.dag").text


def test_a_node_learns_its_parents_and_the_counts(project):
    project.write("say.sub", shell("echo $(DAG_PARENT_NAMES)", "output = $(JOB).out"))
    project.write("count.sh", '#!/bin/sh\necho "$@" >counts\n')
    (project / "count.sh").chmod(0o755)
    nodes = "".join(f"JOB {name} say.sub\n" for name in "ABC")
    script = "SCRIPT PRE C count.sh $DONE_COUNT $NODE_COUNT\n"
    project.write("flow.dag", f"{nodes}PARENT A B CHILD C\n{script}")
    project.run("flow.dag")
    assert (project.read("C.out"), project.read("counts")) == ("A,B\n", "2 3\n")


def test_a_refusal_comes_before_any_job_starts(project):
    project.write("job.sub", shell("touch ran") + shell("true", "use_oauth_services = box"))
    told = project.run("job.sub", expect=2).text
    assert "job.sub:7: only HTCondor" in told and "--on htcondor" in told
    assert not (project / "ran").exists()


def test_a_file_that_gains_what_cannot_be_carried_out_fails_its_node(project):
    project.write("b.sub", shell("touch ran"))
    project.write("later.sub", shell("touch ran", "cron_minute = 5"))
    project.write("a.sub", shell("cp later.sub b.sub"))
    project.write("flow.dag", "JOB A a.sub\nJOB B b.sub\nPARENT A CHILD B")
    assert "`cron_minute`" in project.run("flow.dag", expect=1).text
    assert not (project / "ran").exists()


def test_concurrency_limits_are_named_resources(project):
    text = shell("mkdir lock && sleep 0.2 && rmdir lock", "concurrency_limits = DB:2")
    project.write("job.sub", text.replace("queue", "queue 3"))
    assert "--resource db=N" in project.run("job.sub", expect=2).text
    project.run("job.sub", "-j", 3, "--resource", "db=3")


def test_several_files_run_with_clusters_of_their_own(project):
    for name in "ab":
        project.write(f"{name}.sub", shell(f"echo {name}", "output = $(Cluster).out"))
    project.run("a.sub", "b.sub")
    assert sorted(path.read_text() for path in project.path.glob("*.out")) == ["a\n", "b\n"]


@pytest.mark.parametrize(
    ("commands", "saving"),
    [
        ("checkpoint_exit_code = 85", "test $n = 1 || exit 85"),
        ("when_to_transfer_output = ON_EXIT_OR_EVICT", "trap 'exit 0' TERM"),
    ],
    ids=["on exit", "on eviction"],
)
def test_a_job_that_was_stopped_goes_on_from_its_checkpoint(project, commands, saving):
    project.write(
        "step.sh",
        "#!/bin/sh\nn=$(cat count 2>/dev/null || echo 0); echo $n; echo $((n + 1)) > count\n"
        f'test ! -e "$1/waiting" || exit 0\n{saving}\n'
        'touch "$1/waiting"; while :; do sleep 0.05; done',
    )
    project.write(
        "job.sub",
        f"executable = step.sh\narguments = {project.path}\noutput = out\n"
        f"should_transfer_files = YES\n{commands}\nqueue",
    )
    first = project.start("job.sub")
    until((project / "waiting").exists)
    project.jobyard("cancel", "--all")
    first.process.wait(60)
    project.run("job.sub")
    assert (project.lines("out"), project.read("count")) == (["0", "1"], "2\n")


def test_inputs_that_are_moved_or_packed_come_back_with_the_present_time(project):
    for name in "current", "next", "reads", "kept":
        project.write(name, name)
    before = (project / "kept").stat()
    lines = "should_transfer_files = YES\ntransfer_input_files = current, next, reads, kept"
    project.write("job.sub", shell("mv next current; gzip reads", lines + "\noutput = out"))
    project.run("job.sub")
    assert project.read("current") == "next" and (project / "kept").stat().st_ino == before.st_ino
    assert (project / "reads.gz").stat().st_mtime >= before.st_mtime
    assert project.jobyard("why", "out").stdout.startswith("job[0]: ")
