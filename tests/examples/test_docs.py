"""The documentation does what it says."""

import inspect
import os
import re
import sys
import tomllib

import pytest
from support import manual
from support.manual import CHECKOUT, PAGES, blocks, page, prose, shell

from jobyard import Workflow
from jobyard.backends.registry import backend_class
from jobyard.formats.rule_settings import KEYWORDS
from jobyard.model import layout
from jobyard.model.outcome import Cause
from jobyard.model.pool import Pool
from jobyard.notify.settings import NotifySettings
from jobyard.sites.settings import Common

# The files that a page's examples take the reader to have.
GIVEN = {
    "docs/buffers.md": {"raw/a.bam": ""},
    "docs/software.md": {"ref.fa": "", "envs/samtools.yaml": "dependencies: [samtools]\n"},
    "docs/urls.md": {"lab/reads/a.fq": ""},
    "docs/workflows.md": {"a.fq": "", "b.fq": "", "notes.txt": ""},
}
# Blocks that cannot be tried, by their first lines. Their `jobyard` commands are still parsed.
UNCHECKED = {
    "docs/architecture.md": {
        "formats ──> plan ──> schedule ──> control ──> site ──> inbox ──> worker": "a diagram",
    },
    "docs/exercise.md": {
        "$ jobyard exercise cpu scratch --on slurm -q": "it needs a cluster with broken nodes",
        "working/2026-03-01_08-00/": "a sketch of a folder",
    },
    "docs/sites/cluster.md": {"ID [STATE [NAME [NODE [REASON]]]]": "a grammar"},
    "docs/sites/kubernetes.md": {"FROM python:3.12-slim": "it needs a registry of images"},
    "docs/sites/writing-a-backend.md": {
        "# pyproject.toml of your package": "it is the reader's own package",
        "import pytest": "it imports the reader's own package",
    },
}


@pytest.mark.parametrize("name", [name for name in PAGES if blocks(name) or name in UNCHECKED])
def test_the_examples_work(project, monkeypatch, name):
    """A page's blocks are tried in order, in one folder."""
    monkeypatch.chdir(project.path)
    monkeypatch.setenv("XDG_CONFIG_HOME", project.env["XDG_CONFIG_HOME"])
    for changed_by_loading in "path", "argv":
        monkeypatch.setattr(sys, changed_by_loading, list(getattr(sys, changed_by_loading)))
    for file, text in GIVEN.get(name, {}).items():
        project.write(file, text)
    found, unchecked = blocks(name), UNCHECKED.get(name, {})
    assert unchecked.keys() <= {block.opening for block in found}
    for block, following in zip(found, [*found[1:], None], strict=True):
        try:
            if block.opening in unchecked:
                manual.parse_commands(block.text)
            else:
                is_run_next = bool(following) and following.language == "console"
                manual.try_example(project, block, is_run_next=is_run_next)
        except Exception as error:
            error.add_note(f"in the block at {name}:{block.line}")
            raise


def test_commands_in_the_prose_exist_and_have_those_flags():
    wrong = []
    for name in PAGES:
        for mention in re.findall(r"`jobyard\s+([a-z][^`|]*)", prose(name)):
            command, words = manual.subcommand(mention.split())
            named = {word.partition("=")[0] for word in words if re.match(r"--?[a-z]", word)}
            wrong += [(name, mention)] * (not named <= manual.flags(command) | {"--help"})
    assert wrong == []


def test_links_lead_somewhere_and_the_readme_leads_to_every_page():
    broken, links = [], {name: set() for name in PAGES}
    for name in PAGES:
        for link in re.findall(r'(?:\]\(|src=")(?!https?:)([^)"\s]+)', prose(name)):
            path, _, anchor = link.partition("#")
            target = os.path.normpath(os.path.join(os.path.dirname(name), path)) if path else name
            links[name].add(target)
            if not (CHECKOUT / target).exists() or anchor not in {"", *_anchors(target)}:
                broken.append((name, link))
    assert broken == []
    listed = links["README.md"] | links["docs/clusters.md"]
    assert {name for name in PAGES if name.startswith("docs/")} - listed == set()


def _anchors(target):
    return manual.anchors(target) if target in PAGES else ()


def test_the_tests_that_hold_the_promises_exist():
    files = re.findall(r"`(\w+/test_\w+\.py)`", page("docs/guarantees.md"))
    assert files
    assert [file for file in files if not (CHECKOUT / "tests" / file).exists()] == []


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
    text = "".join(page(f"docs/{name}.md") for name in ("commands", "exercise", "buffers", "queue"))
    flags = {flag for command in manual.commands() for flag in manual.flags(command)}
    assert {"--dry-run", "--hurry"} <= flags
    assert {flag for flag in flags if not re.search(rf"[` ]{flag}[` ]", text)} == set()


def test_every_setting_cause_extra_and_stored_file_is_documented():
    extras = tomllib.loads(page("pyproject.toml"))["project"]["optional-dependencies"]
    stored = [path for name, path in vars(layout).items() if name.isupper() and "/" in path]
    expected = {
        ("clusters", "pilots"): Common.__struct_fields__,
        ("buffers",): set(Pool.__struct_fields__) - {"name", "defined_in", "read_at"},
        ("notices",): NotifySettings.__struct_fields__,
        ("policies",): list(Cause),
        ("installing",): extras.keys() - {"dev"},
        ("guarantees",): [os.path.basename(path) for path in stored],
    }
    for name in PAGES:
        site = name.removeprefix("docs/sites/").removesuffix(".md")
        if name.startswith("docs/sites/") and site != "writing-a-backend":
            expected[(f"sites/{site}",)] = backend_class(site).options_type.__struct_fields__
    missing = [
        (names, word)
        for names, words in expected.items()
        for word in words
        if not any(re.search(rf"`{word}/?`", page(f"docs/{name}.md")) for name in names)
    ]
    assert missing == []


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
