"""The documentation does what it says."""

import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import click
import pytest

from jobyard import Workflow
from jobyard.cli import jobyard
from jobyard.formats.rule_settings import KEYWORDS

CHECKOUT = Path(__file__).resolve().parents[2]


def page(name):
    return (CHECKOUT / name).read_text()


def timeless(text):
    return [re.sub(r" in \d[\d.ms]*s\b", "", line).rstrip() for line in text.splitlines()]


def shell(project, command):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-c", command],
        cwd=project.path,
        env=project.env | {"PATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout + done.stderr


@pytest.mark.parametrize("name", ["README.md", "docs/tutorial.md"])
def test_commands_print_what_the_page_shows(project, name):
    checked = 0
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", page(name), re.M | re.S):
        if language == "python":
            adding, file = re.match(r"# (add to )?(\S+)\n", block).groups()
            project.write(file, (project.read(file) if adding else "") + block)
        elif language == "console":
            for command, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", block, re.M):
                printed = timeless(shell(project, command))
                for line in timeless(shown):
                    assert line in printed, command
                    checked += 1
    assert checked


def test_the_table_of_quoting(project):
    section = page("docs/workflows.md").partition("### Quoting")[2].partition("\n## ")[0]
    cases = re.findall(r"^\| `(.+)` \| `(.+)` \|$", section, re.M)
    assert cases
    project.write("my file")
    project.workflow(f"""
        for n, (written, _) in enumerate({cases!r}):
            wf.job(f"case{{n}}", input="my file", params={{"flags": "-n -r"}}, shell=written)
    """)
    commands = [job["command"] for job in project.json("run", "-n")["jobs"]]
    assert commands == [meant for _, meant in cases]


def test_every_flag_is_documented():
    text = "".join(page(f"docs/{name}.md") for name in ("commands", "clusters", "exercise"))
    context = click.Context(jobyard)
    flags = {
        flag
        for name in jobyard.list_commands(context)
        for parameter in jobyard.get_command(context, name).params
        for flag in parameter.opts
        if flag.startswith("-")
    }
    assert "--dry-run" in flags
    assert {flag for flag in flags if not re.search(rf"[` ]{flag}[` ]", text)} == set()


def test_every_keyword_is_documented():
    arguments = inspect.signature(Workflow.run).parameters.keys() - {"self", "targets"}
    text = page("docs/workflows.md")
    assert {word for word in KEYWORDS | arguments if f"`{word}`" not in text} == set()


def test_completion_offers_the_jobs_of_the_latest_run(project):
    project.workflow('wf.job("greet", shell="echo hello")')
    project.run()
    assert "complete " in shell(project, "_JOBYARD_COMPLETE=bash_source jobyard")
    words = "COMP_WORDS='jobyard logs gr' COMP_CWORD=2"
    assert "greet" in shell(project, f"{words} _JOBYARD_COMPLETE=bash_complete jobyard")
