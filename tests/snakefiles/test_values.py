"""A Snakefile's job is recorded with the values that it was given, and runs as it was planned."""

import json
import re

import pytest
from support.project import until
from support.snakefiles import forked

from jobyard.formats.snakemake.script_config import ALL, config_keys

VALUES = """
import os
from pathlib import Path
configfile: "config.yaml"
WORD = config["word"]
def depth():
    return config["depth"]
rule all:
    input: "command", "named", "global", "path", "derived", "body", "helper", "script", "variable",
           "picked/a", "unordered"
rule command:
    output: "command"
    threads: config["threads"]
    params: flag=lambda wildcards, threads: f"-t {threads}"
    shell: "echo {config[depth]} {threads} {params.flag} {workflow.basedir} > {output}"
rule named:
    input: case=config["case"], control=config["control"]
    output: "named"
    shell: "cat {input.case} {input.control} > {output}"
rule word:
    output: "global"
    shell: "echo {WORD} > {output}"
rule path:
    output: "path"
    params: Path(WORD)
    shell: "echo {params} > {output}"
rule derived:
    input: "a"
    output: "derived"
    params: lambda wildcards, input: f"{input[0]}-{WORD}"
    shell: "echo {params} > {output}"
rule body:
    output: "body"
    run:
        shell("echo {config[word]} > {output}")
rule helper:
    output: "helper"
    run:
        Path(output[0]).write_text(str(depth()))
rule picked:
    output: "picked/{sample}"
    run:
        Path(output[0]).write_text(config["samples"][wildcards.sample])
rule script:
    output: "script"
    script: "script.py"
rule variable:
    output: "variable"
    shell: "echo ${{RATE:-1}} $TMPDIR > {output}"
rule unordered:
    input: list(set(config["files"]))
    output: "unordered"
    shell: "cat {input} > {output}"
"""
CONFIG = {"word": "x", "depth": 10, "threads": 1, "case": "a", "control": "b", "unused": 1}
CONFIG |= {"samples": {"a": "one"}, "files": ["a", "b"]}


def run(project, *arguments, status=0):
    reply = forked("jobyard", project.path, "run", "--cores=2", *arguments, env=project.env)
    assert reply.status == status, reply.text
    return reply


def test_a_job_reruns_for_just_the_values_that_it_uses(project):
    def stale(**changes):
        project.write("config.yaml", json.dumps(CONFIG | changes))
        jobs = json.loads(run(project, "-n", "--json").stdout)["jobs"]
        return {job["rule"] for job in jobs} - {"all"}

    project.write("Snakefile", VALUES)
    project.write("script.py", 'open("script", "w").write(str(snakemake.config["depth"]))')
    project.write("a", "A")
    project.write("b", "B")
    project.write("config.yaml", json.dumps(CONFIG))
    run(project)
    project.path = project.path.rename(project.path.with_name("moved"))
    assert stale(unused=2, threads=2, samples={"b": "two", "a": "one"}, files=["b", "a"]) == set()
    assert stale(depth=30, case="b", control="a") == {"command", "helper", "script", "named"}
    assert stale(word="y") == {"word", "path", "derived", "body"}
    project.env["RATE"] = "0.2"
    assert stale(samples={"a": "two"}) == {"picked", "variable"}


def test_edits_during_a_run_reach_no_job_that_was_planned(project):
    files = {
        "Snakefile": """
import own
configfile: "config.yaml"
SHEET = open("sheet.txt").read()
rule second:
    input: "first"
    output: "second"
    run:
        shell("echo old {config[qual]} {SHEET} {own.WORD} > {output}")
rule first:
    output: "first"
    shell: "touch started; until [ -e go ]; do sleep 0.05; done; touch {output}"
""",
        "config.yaml": "qual: old",
        "sheet.txt": "old",
        "own.py": "WORD = 'old'",
    }
    for name, text in files.items():
        project.write(name, text)
    background = project.start()
    until((project / "started").exists, 180)
    for name, text in files.items():
        project.write(name, text.replace("old", "edited"))
    project.write("go")
    background.finish()
    assert project.lines("second") == ["old old old old"]
    run(project)
    assert project.lines("second") == ["edited edited edited edited"]


def test_a_failed_update_runs_again(project):
    rule = 'rule r:\n input: "batch"\n output: update("ledger")\n shell: "{}"\n'
    project.write("Snakefile", rule.format("cat {input} >> {output}; test ! -e outage"))
    project.write("batch", "one\n")
    run(project)
    project.write("batch", "two\n")
    project.write("outage")
    run(project, status=1)
    (project / "outage").unlink()
    run(project)
    run(project)
    assert project.lines("ledger") == ["one", "two"]


def test_what_snakemake_remade_with_other_values_is_no_edit(project):
    project.write(
        "Snakefile",
        """
rule all:
    input: "parameter", "setting", "edited"
rule parameter:
    output: "parameter"
    params: q=config["qual"]
    shell: "echo {params.q} > {output}"
rule setting:
    output: "setting"
    shell: "echo {config[qual]} > {output} # {threads}"
rule edited:
    output: "edited"
    shell: "echo {config[word]} > {output}"
""",
    )
    run(project, "--set=qual=20", "--set=word=x")
    words = (
        "-c1",
        "-f",
        "parameter",
        "setting",
        "--scheduler=greedy",
        "--config",
        "qual=2",
        "word=x",
    )
    assert forked("snakemake", project.path, *words).status == 0
    project.write("edited", "by hand")
    assert "Keeping 1 output" in run(project, "--set=qual=20", "--set=word=x").text
    assert project.lines("parameter") == project.lines("setting") == ["20"]
    run(project, "--set=qual=20", "--set=word=y")
    assert project.lines("edited") == ["y"]


NAMED = """
import re
import gzip as codec
from collections import defaultdict
PATTERN, TABLE = re.compile("apple"), defaultdict(lambda: "apple")
rule all:
    input: "copy", "literal", "filled", "values", "module"
rule copy:
    output: "copy"
    params: f=workflow.source_path("data.txt")
    shell: "cat {params.f} > {output}"
rule literal:
    output: "literal"
    run: shell("cat data.txt > {output}")
rule filled:
    output: "filled"
    params: f="data.txt"
    run:
        command = "cat {params.f} > {output}"
        shell(command)
rule values:
    output: "values"
    run: open(output[0], "w").write(PATTERN.pattern + TABLE.default_factory())
rule module_name:
    output: "module"
    run: open(output[0], "w").write(codec.__name__)
"""


def test_files_and_values_that_a_rule_only_names_rerun_it(project):
    for word, module in ("apple", "gzip"), ("pear", "bz2"):
        project.write("Snakefile", NAMED.replace("apple", word).replace("gzip", module))
        project.write("data.txt", word)
        project.run()
        found = [project.read(name) for name in ("copy", "literal", "filled", "values", "module")]
        assert found == [word, word, word, word * 2, module]
    assert "Nothing to do" in project.run().text


def say(project, *arguments):
    reply = forked("jobyard", project.path, *arguments, env=project.env)
    assert reply.status == 0, reply.text
    return reply.text


def test_a_changed_secret_is_in_no_reason(project):
    rule = 'rule a:\n output: "a"\n params: api_token="{}", n={}\n shell: "touch a"\n'
    project.write("Snakefile", rule.format("hunter1", 1))
    run(project)
    project.write("Snakefile", rule.format("hunter1", 2))
    assert "parameter n changed from 1 to 2" in run(project, "-n").text
    project.write("Snakefile", rule.format("hunter2", 1))
    run(project)
    project.write("Snakefile", rule.format("hunter3", 1))
    run(project, "--touch")
    say(project, "report", "-o", "report.html")
    shown = project.read("report.html"), say(project, "provenance", "a"), say(project, "why", "a")
    assert all("parameter api_token changed" in one and "hunter" not in one for one in shown)
    project.write("Snakefile", rule.format("hunter4", 1))
    verdict = run(project, "-n", "--snakemake=--rerun-triggers params").text
    assert "Params have changed" in verdict and "hunter" not in verdict


def test_an_updated_file_is_known_by_its_name_and_its_edits_count(project):
    project.write(
        "Snakefile",
        """
rule read:
    input: "db"
    output: "copy"
    shell: "cp db copy; if [ -e meddle ]; then rm meddle; sleep 0.1; echo late >> db; fi"
rule append:
    output: update("db")
    shell: "echo one >> db"
""",
    )
    run(project)
    project.write("db", "edited\n")
    project.write("meddle")
    run(project)
    assert project.lines("copy")[0] == "edited"
    run(project)
    assert project.lines("copy") == ["edited", "late"]
    assert say(project, "why", "db").startswith("append: it is up to date")
    for command in ("provenance", "db"), ("provenance", "copy"), ("clean", "append"):
        text = say(project, *command)
        assert " db" in text and ".snakemake" not in text
    say(project, "report", "-o", "report.html")
    assert ".snakemake" not in project.read("report.html")
    assert "Nothing to do" in run(project).text


def test_files_in_storage_are_known_by_their_names(project):
    project.write(
        "Snakefile",
        """
storage:
    provider="fs"
rule middle:
    input: storage("far/source")
    output: storage("far/middle")
    shell: "cp {input} {output}"
""",
    )
    project.write("far/source", "text")
    run(project)
    traced = json.loads(say(project, "provenance", "far/middle", "--json"))
    assert [one["path"] for one in traced["files"] + traced["sources"]] == [
        "far/middle",
        "far/source",
    ]
    assert say(project, "why", "far/middle").startswith("middle: ")
    assert "read by middle" in say(project, "why", "far/source")


def test_wildcards_count_by_what_they_fill_in(project):
    rules = """
rule all:
    input: "A_B.shell", "A_B.body"
rule command:
    output: "{tumor}_{normal}.shell"
    shell: "echo {wildcards.tumor} > {output}"
rule body:
    output: "{case}_{control}.body"
    run:
        shell("echo {wildcards.case} > {output}")
"""
    project.write("Snakefile", rules)
    run(project)
    project.write("Snakefile", rules.replace("tumor", "sample"))
    assert "Nothing to do" in run(project).text
    project.write("Snakefile", re.sub(r"(\{\w+\})_(\{\w+\})", r"\2_\1", rules))
    run(project)
    assert project.lines("A_B.shell") == project.lines("A_B.body") == ["B"]


def test_what_snakemake_made_with_another_global_value_is_not_adopted(project):
    project.write(
        "Snakefile",
        """
REF = config.get("ref", "hg38")
rule all:
    input: "global", "derived", "same"
rule plain:
    output: "global"
    shell: "echo {REF} > {output}"
rule derived:
    output: "derived"
    params: lambda wildcards, output: REF
    shell: "echo {params} > {output}"
rule same:
    output: "same"
    params: lambda wildcards, threads: threads
    threads: 2
    shell: "sh tool.sh {params} > {output}"
""",
    )
    project.write("tool.sh", "echo $1")
    words = "-c1", "--scheduler=greedy", "--config", "ref=mm10"
    assert forked("snakemake", project.path, *words).status == 0
    run(project)
    assert project.lines("global") == project.lines("derived") == ["hg38"]
    (step,) = json.loads(say(project, "provenance", "same", "--json"))["steps"]
    assert "adopted" in step["note"]
    assert not any(step[key] for key in ("recipe", "parameters", "own_files", "programs"))


@pytest.mark.parametrize(
    "script, keys",
    [
        ('def main(smk):\n    print(smk.config["a"])\nmain(snakemake)', ["a"]),
        ('s = snakemake  # of snakemake\nprint(s.config.get("a"), snakemake.input)', ["a"]),
        ("def main(smk):\n    helper.main(smk)\nmain(snakemake)", [ALL]),
        ("def main(job):\n    pass\nmain(job=snakemake)", [ALL]),
        ("from snakemake.script import snakemake\nprint(snakemake.output)", []),
        ('echo ${snakemake_config["a"]} ${snakemake_config[b]}', ["a", "b"]),
        ('echo "${!snakemake_config[@]}"', [ALL]),
        ('x <- snakemake@config[["a"]]; y <- snakemake@config$b # (snakemake)', ["a", "b"]),
        ("if (TRUE) { fit(x, snakemake) }", [ALL]),
    ],
)
def test_the_settings_that_a_script_may_read(script, keys):
    assert config_keys(script) == keys


def test_a_script_is_in_the_provenance_and_a_file_in_its_parameters_counts(project):
    project.write("Snakefile", "rule a:\n output: 'out'\n params: g='genes.txt'\n script: 'fit.py'")
    project.write("fit.py", "open('out', 'w').write(open(snakemake.params.g).read())")
    for genes in "one", "another":
        project.write("genes.txt", genes)
        project.run()
        assert project.read("out") == genes
    assert "fit.py" in project.json("provenance", "out")["runs"][0]["files"]
