"""A Snakefile's failures show their causes, and its jobs their real commands."""

import json

import pytest
from support.snakefiles import forked


def jobyard(project, *arguments, expect=0):
    reply = forked("jobyard", project.path, *arguments, env=project.env)
    assert reply.status == expect, reply.text
    return reply.text


@pytest.mark.parametrize("directive", ["", 'benchmark: "times"'], ids=["plain", "through"])
def test_a_failure_shows_the_command_and_its_log(project, directive):
    project.write("work/tool.sh", 'echo "the index is corrupt" >&2; exit 1')
    project.write(
        "Snakefile",
        f"""
workdir: "work"
rule tool:
    output: directory("out")
    log: "out/tool.log"
    params: k=19
    threads: 2
    {directive}
    shell: "touch out/part; sh tool.sh {{params.k}} {{threads}} 2> {{log}}"
""",
    )
    command = "touch out/part; sh tool.sh 19 2 2> out/tool.log"
    assert f"    {command}\n" in jobyard(project, "run", "-n", "-j2")
    for _ in range(2):
        said = jobyard(project, "run", "-j2", expect=1)
        assert f"  command: {command}\n" in said and "| the index is corrupt" in said
    assert "the index is corrupt" in jobyard(project, "logs", "tool")
    assert project.history()[-1]["command"] == command
    assert [path.name for path in project.path.glob("work/out*/*")] == ["tool.log"]


def test_a_job_without_a_shell_shows_its_script_or_its_block(project):
    project.write("tools/a.py")
    project.write(
        "Snakefile",
        """
rule python:
    input: "a.out"
    run:
        for name in input:
            print(name)
rule script:
    output: "{tool}.out"
    script: "tools/{wildcards.tool}.py"
""",
    )
    script, block = (
        j["command"] for j in json.loads(jobyard(project, "run", "-n", "--json"))["jobs"]
    )
    assert script == "script: tools/a.py"
    assert block == "run:  # Snakefile:2\n    for name in input:\n        print(name)"


@pytest.mark.parametrize(
    "text, message",
    [
        ("a = 1\nb = = 2", "part.smk:2: syntax error"),
        ("rule a:\n  shell: ':'\nrule b:\n  output: 'x' 1", "part.smk:4: syntax error"),
        ("\nrule a:\n  outptu: 'a'", "part.smk:3: syntax error"),
        ("if True:\n    a = 1\n  b = 2", "part.smk:3: syntax error"),
        ("a = 1\nb = (1,\n", "part.smk:"),
        ("\nimport helper", "helper.py:2: syntax error"),
        ("rule a:\n  shell: ':'\nb = c", "part.smk:3: NameError"),
        ("\ninclude: 'absent.smk'", "part.smk:2: "),
        ("\nrule a:\n  benchmark: 't'\n  shell: 'echo {params.typo}'", "part.smk:2: "),
        ("\nrule a:\n  script: '{params.typo}.py'", "part.smk:2: "),
        (
            "rule a:\n  input: '2.x', '1.x'\nrule b:\n  output: '{n}.x'\n"
            "  params: v=lambda w: range(int(w.n))\n  shell: 'echo {params.v[1]}'",
            "part.smk:6: IndexError",
        ),
    ],
)
def test_a_dry_run_names_the_included_file_of_an_error(project, text, message):
    project.write("Snakefile", '\n\n\n\n\n\ninclude: "rules/part.smk"\n')
    project.write("rules/part.smk", text + "\n")
    project.write("rules/helper.py", "a = 1\nb = = 2\n")
    assert f"error: rules/{message}" in jobyard(project, "run", "-nq", "a", expect=2)
