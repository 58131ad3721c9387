"""The pages of the manual, and a reader who tries their examples."""

import os
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import click
from support.project import HEADER

from jobyard.cli import jobyard
from jobyard.cli.common import read_site_options
from jobyard.config.pools import read_pools
from jobyard.config.settings import read_settings
from jobyard.formats.load import load
from jobyard.model.records import Source
from jobyard.model.tables import Table, read_table
from jobyard.notify.settings import NotifySettings
from jobyard.plan.resolve import resolve
from jobyard.sites.settings import SiteSettings, site_table

CHECKOUT = Path(__file__).resolve().parents[2]
PAGES = sorted(
    str(path.relative_to(CHECKOUT))
    for pattern in ("*.md", "docs/**/*.md", "examples/**/*.md")
    for path in CHECKOUT.glob(pattern)
)
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.M | re.S)
NAMED = re.compile(r"(?:#!.*\n)?# (add to )?([\w/]+\.\w+|Snakefile)\n")


@dataclass
class Block:
    line: int
    language: str
    text: str

    @property
    def opening(self):
        return self.text.partition("\n")[0]


def page(name):
    return (CHECKOUT / name).read_text()


def prose(name):
    return FENCED.sub("", page(name))


def blocks(name):
    text = page(name)
    return [
        Block(text.count("\n", 0, match.start()) + 1, *match.groups())
        for match in FENCED.finditer(text)
    ]


def anchors(name):
    headings = re.findall(r"^#+ (.*)", prose(name), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def shell(project, command):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-c", command],
        cwd=project.path,
        env=project.env | {"PATH": path},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == 0, f"{command}\n{done.stdout}"
    return done.stdout


def try_example(project, block, *, is_run_next):
    """In the project's folder. Only a `console` block starts anything."""
    if block.language == "console":
        run_session(project, block.text)
    elif block.language == "toml":
        project.write("jobyard.toml", block.text)
        read_all_settings()
    elif named := NAMED.match(block.text):
        adding, file = named.groups()
        project.write(file, (project.read(file) if adding else "") + block.text)
        if not is_run_next and block.language != "csv":
            plan(file)
    elif block.language == "python":
        project.write("example.py", HEADER + block.text.replace("s3://", f"file://{project.path}/"))
        plan("example.py")
    else:
        assert block.language == "sh", "nothing checks this block: list it in UNCHECKED"
        subprocess.run(["bash", "-n"], input=block.text, text=True, check=True)
        parse_commands(block.text)


def run_session(project, text):
    """Each command must succeed, and print the lines below it in that order, among others."""
    assert text.startswith("$ ")
    assert not re.search(r"--on\b|://|jobyard (sites|doctor|init)", text), "it looks beyond here"
    for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", text, re.M):
        printed = shell(project, command)
        rest = iter(timeless(printed))
        assert all(line in rest for line in timeless(shown)), f"{command}\n{printed}"


def timeless(text):
    return [re.sub(r" in \d[\d.ms]*s\b", "", line).rstrip() for line in text.splitlines()]


def read_all_settings():
    settings = read_settings()
    read_table(settings.notify, NotifySettings)
    read_pools()
    for name, table in settings.sites.items():
        SiteSettings(name, table)


def plan(file):
    blueprint = load(Source(file))
    used = {job.rule.name for job in resolve(blueprint).jobs}
    assert {rule.name for rule in blueprint.rules} <= used, "no target needs one of the rules"


def parse_commands(text):
    for line in re.findall(r"(?:^|\$ |\| )jobyard ([^|>;\n]*)", text, re.M):
        words = shlex.split(line, comments=True)
        command, words = subcommand(words)
        given = command.make_context(command.name, words).params
        if given.get("on") not in (None, "local") and "site_options" in given:
            table = site_table(given["on"], read_settings().sites)
            options = Table(read_site_options(given["site_options"]))
            SiteSettings(given["on"], table.overridden_by(options))
    for target in re.findall(r"^make ([a-z-]+)", text, re.M):
        assert f"\n{target}:" in page("Makefile")


def subcommand(words):
    """The command that the first words name, and the other words."""
    command = jobyard
    while isinstance(command, click.Group) and words and re.fullmatch("[a-z]+", words[0]):
        command, words = command.get_command(click.Context(command), words[0]), words[1:]
        assert command, "there is no such command"
    return command, words


def flags(command):
    return {flag for parameter in command.params for flag in parameter.opts if flag[0] == "-"}


def commands(group=jobyard):
    context = click.Context(group)
    for name in group.list_commands(context):
        yield (command := group.get_command(context, name))
        if isinstance(command, click.Group):
            yield from commands(command)
