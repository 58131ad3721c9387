"""Snakefiles over several runs: crashes, edits, a folder shared with Snakemake, and refusals."""

import json
import os
import shutil
from importlib import metadata

import pytest
from support.project import until
from support.snakefiles import assert_idle, forked, survives_being_killed

from jobyard.channel.contact import CONTACT
from jobyard.formats.load import load
from jobyard.model.errors import JobyardError
from jobyard.model.records import Source

CHAIN = """
rule c:
    input: "b", ancient("reference")
    output: "c"
    params: word=config.get("word", "x")
    shell: "echo c >> bodies; cat b > c; echo {params.word} >> c"
rule b:
    input: "a"
    output: "b"
    shell: "echo b >> bodies; head -1 a > b"
"""


def ran(project, program, *arguments):
    """The bodies that one more run runs."""
    project.write("bodies")
    command = ["run"] if program == "jobyard" else ["--scheduler=greedy"]
    reply = forked(program, project.path, *command, "--cores=2", *arguments, env=project.env)
    assert reply.status == 0, reply.text
    return "".join(project.lines("bodies"))


def test_a_run_survives_being_killed(project):
    survives_being_killed(project, "--cores=4")


def test_the_two_runners_take_turns_in_one_folder(project):
    project.write("workflow/Snakefile", CHAIN)
    project.write("a", "1\n")
    project.write("reference")
    assert ran(project, "snakemake") == "bc"
    os.utime(project / "a")  # newer than its output, but as Snakemake recorded it
    assert ran(project, "jobyard") == ""
    project.write("a", "1\nmore\n")
    project.write("reference", "new")
    assert ran(project, "jobyard") == "b"  # which comes out the same
    assert ran(project, "snakemake") == ""
    assert ran(project, "jobyard", "--set=word=y") == "c"
    assert ran(project, "snakemake", "--config", "word=y") == ""
    project.write("a", "2\n")
    assert ran(project, "snakemake") == "bc"
    assert ran(project, "jobyard") == ""
    (project / "b").unlink()
    assert ran(project, "jobyard") == ""
    assert ran(project, "jobyard", "--force=c") == "bc"
    assert ran(project, "jobyard", "--snakemake=--forceall", "b") == "b"
    assert project.lines("c") == ["2", "x"]


def test_what_snakemake_left_stale_or_incomplete_is_not_adopted(project):
    project.write("Snakefile", CHAIN)
    project.write("a", "1\n")
    project.write("reference")
    ran(project, "snakemake")
    project.write(".snakemake/incomplete/Yg==", "{}")  # the marker for "b"
    plan = json.loads(forked("jobyard", project.path, "run", "-n", "--json").text)
    assert [job["id"] for job in plan["jobs"]] == ["b", "c"]
    assert "head -1 a > b" in plan["jobs"][0]["command"]
    (project / ".snakemake/incomplete/Yg==").unlink()
    assert ran(project, "jobyard", "--set=word=y") == "c"


def refusal(project, *arguments):
    reply = forked("jobyard", project.path, "run", "--cores=2", *arguments, env=project.env)
    assert reply.status == 2, reply.text
    return reply.text


def test_an_output_that_snakemake_does_not_vouch_for_is_asked_about(project):
    project.write("Snakefile", CHAIN)
    project.write("a", "1\n")
    project.write("reference")
    project.write("b", "cut")
    assert "b has no record" in refusal(project)
    assert ran(project, "jobyard", "--remake") == "bc"
    shutil.rmtree(project / ".jobyard")
    project.write("c", "cut")
    assert "1 result" in refusal(project)
    assert ran(project, "jobyard", "--keep") == ran(project, "jobyard") == ""


def test_going_back_to_a_working_directory_reruns_nothing(project):
    project.write("Snakefile", CHAIN)
    for folder in "AB":
        project.write(f"{folder}/a", folder)
        project.write(f"{folder}/reference")
    for folder in "ABAB":
        ran(project, "jobyard", f"--snakemake=--directory {folder}")
        shutil.rmtree(project / folder / ".snakemake")  # only Jobyard's records are left
    assert project.lines("A/bodies") == project.lines("B/bodies") == ["b", "c"]


def test_results_whose_sources_have_gone_are_asked_about(project):
    project.write(
        "Snakefile",
        """
rule joint:
    input: expand("{s}.bam", s=config.get("samples") or glob_wildcards("reads/{s}.fq").s)
    output: "joint"
    shell: "cat {input} > joint"
rule align:
    input: "reads/{s}.fq"
    output: "{s}.bam"
    params: k=config.get("k", 19)
    shell: "echo {wildcards.s} >> bodies; echo {params.k} {input} > {output}"
""",
    )
    for sample in "ab":
        project.write(f"reads/{sample}.fq")
    both = "--set=samples=[a,b]"
    ran(project, "jobyard", both)
    (project / "reads/a.fq").unlink()
    assert ran(project, "jobyard", both) == ""
    assert "a.bam cannot be made without reads/a.fq" in refusal(project, both, "--set=k=15")
    assert ran(project, "jobyard", both, "--set=k=15", "--keep") == "b"
    assert ran(project, "jobyard", both, "--set=k=15") == ""
    shutil.rmtree(project / "reads")
    assert "folder reads is missing or empty" in refusal(project)


def test_a_rule_without_outputs_always_runs_and_a_spent_checkpoint_does_not(project):
    project.write(
        "Snakefile",
        """
rule say:
    input: "end"
    shell: "echo s >> bodies"
checkpoint choose:
    output: temp("choice")
    shell: "echo c >> bodies; touch choice"
rule end:
    input: lambda w: checkpoints.choose.get().output
    output: "end"
    shell: "echo e >> bodies; touch end"
""",
    )
    assert ran(project, "jobyard") == "ces"
    assert ran(project, "jobyard") == "s"
    assert_idle(forked("snakemake", project.path, "-n", "end"))
    (project / "end").unlink()
    assert ran(project, "jobyard") == "ces"


def test_a_worker_that_shares_no_files_gets_the_snakefile(project, tmp_path):
    head = 'configfile: "config.yaml"\ninclude: "rules.smk"\n'
    project.write("workflow/Snakefile", head + 'rule all:\n input: "b"\n')
    project.write(
        "workflow/rules.smk",
        'rule b:\n input: "a"\n output: "b"\n script: "b.sh"\n'
        'rule a:\n output: "a"\n log: "logs/a"\n shell: "echo {config[word]} > a"\n',
    )
    project.write("workflow/b.sh", "(cat a; echo ${snakemake_config[word]} $PWD) > b")
    project.write("config.yaml", "word: far")
    run = project.start("--on", "workers", "-o", "listen=127.0.0.1")
    until((project / CONTACT).exists)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    shutil.copy(project / CONTACT, elsewhere)
    project.start("-C", elsewhere, "--contact", "contact.json", command="worker")
    run.finish()
    first, second, folder = project.read("b").split()
    assert first == second == "far" and folder != str(project.path)


@pytest.mark.parametrize(
    "text, arguments, message",
    [
        ("rule a:\n    outptu: 'a'\n", [], "Snakefile:2: syntax error"),
        ("x = 1\nrule a:\n    input: y\n", [], "Snakefile:3: NameError"),
        ("\nrule a:\n    input: 'absent'\n", [], "Snakefile:2: MissingInputException"),
        ("rule a:\n    shell: 'echo {typo}'\n", ["-n"], "Snakefile:2: NameError: The name 'typo'"),
        ("", ["--snakemake=--report r.html"], "cannot honour Snakemake's option --report"),
        ("", ["--snakemake=--executor touch"], "Use `jobyard run --touch`"),
        ("", ["--config", "depth=3"], "write --set depth=3"),
        ("", ["--snakemake=--nonsense"], "unrecognized arguments: --nonsense"),
        (
            "rule a:\n input: 's'\n shell: ':'\nrule s:\n output: service('s')\n shell: ':'",
            [],
            "Snakefile:4: Jobyard cannot honour service()",
        ),
    ],
    ids=[
        "syntax",
        "name",
        "input",
        "command",
        "option",
        "executor",
        "config",
        "unknown",
        "service",
    ],
)
def test_a_refusal_names_its_cause_and_starts_nothing(project, text, arguments, message):
    project.write("Snakefile", text + "\n")
    reply = forked("jobyard", project.path, "run", *arguments)
    assert reply.status == 2 and message in reply.text, reply.text
    assert not (project / ".jobyard").exists()


@pytest.mark.parametrize("version", ["8.30.0", "10.0.0"])
def test_other_versions_of_snakemake_are_refused(project, monkeypatch, version):
    project.write("a.smk")
    monkeypatch.setattr(metadata, "version", lambda name: version)
    with pytest.raises(JobyardError, match=f"does not work with Snakemake {version}"):
        load(Source(str(project / "a.smk")))


def test_a_list_of_commands_still_runs_beside_a_snakefile(project):
    project.write("Snakefile", 'rule a:\n    output: "made"\n    shell: "touch made"\n')
    project.write("list.txt", "touch listed\n")
    assert "as a list of commands" in project.run("list.txt").text
    assert (project / "listed").exists() and not (project / "made").exists()


def test_files_from_windows_are_read_and_a_bad_config_file_is_named(project):
    project.write("Snakefile", '\ufeffrule a:\r\n  output: config["n"]\r\n  shell: "touch é"\r\n')
    project.write("good.yaml", "\ufeffn: é\r\n")
    project.write("bad.yaml", "n: [\n")
    assert "touch é" in forked("jobyard", project.path, "run", "-n", "--config", "good.yaml").text
    reply = forked("jobyard", project.path, "run", "--config", "good.yaml", "--config", "bad.yaml")
    assert reply.status == 2 and "error: bad.yaml: " in reply.text, reply.text


def test_a_mistyped_setting_and_a_lock_are_refused(project):
    def said(*arguments):
        return forked("jobyard", project.path, "run", *arguments, env=project.env).text

    project.write("Snakefile", 'configfile: "c.yaml"' + CHAIN)
    project.write("c.yaml", "depth: 1")
    project.write("a")
    project.write("reference")
    assert "Did you mean 'word'?" in said("--set", "wrod=y")
    assert "Did you mean 'depth'?" in said("--set", "dept=2")
    project.write(".snakemake/locks/0.input.lock", "a\n")
    project.write(".snakemake/locks/0.output.lock", "elsewhere\n")
    assert "Would run 2" in said("-n", "--set", "depth=2")
    project.write(".snakemake/locks/0.output.lock", "b\n")
    assert "Snakemake has locked b" in said() and not project.lines("bodies")
    assert "Ran 2" in said("--snakemake=--nolock")


def test_a_log_may_be_read_later_but_not_be_an_earlier_jobs_file(project):
    rules = """
rule last:
    input: lambda w: checkpoints.plot.get() and "%s"
    output: "last"
    shell: "cp {input} last"
checkpoint plot:
    input: "count"
    output: "plot"
    log: "%s"
    shell: "touch plot; echo said >{log}"
rule count:
    input: "raw"
    output: "count", "extra"
    shell: "touch {output}"
"""
    project.write("raw", "data")
    for log in "raw", "extra":
        project.write("Snakefile", rules % ("plot", log))
        project.run(expect=2)
    assert project.read("raw") == "data" and not (project / "count").exists()
    project.write("Snakefile", rules % ("plot.log", "plot.log"))
    project.run()
    assert project.lines("last") == ["said"]
