"""Each Snakefile in cases.txt gives the same files and the same ending as under Snakemake."""

import os
import re
from pathlib import Path

import pytest
from support.snakefiles import assert_idle, forked

_, *CASES = re.split(r"^=== ", Path(__file__).with_name("cases.txt").read_text(), flags=re.M)
NEVER_FINISHED = {"no_outputs", "update_in_place"}  # Snakemake runs these every time


def contents(folder):
    found = {}
    for path in folder.rglob("*"):
        parts = path.relative_to(folder).parts
        if path.is_dir() or {".snakemake", ".jobyard", "__pycache__"} & set(parts):
            continue
        text = os.readlink(path) if path.is_symlink() else path.read_text()
        found["/".join(parts)] = "varies" in parts or text, bool(path.stat().st_mode & 0o200)
    return found


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.split()[0])
def test_same_as_snakemake(case, tmp_path):
    heading, _, body = case.partition("\n")
    name, *words = heading.split()
    fails = "fails" in words
    words = [word for word in words if word != "fails"]
    files = ["Snakefile", *re.split(r"^--- (.+)\n", body, flags=re.M)]
    ours, theirs = tmp_path / "jobyard/project", tmp_path / "snakemake/project"
    for folder in ours, theirs:
        for path, text in zip(files[::2], files[1::2], strict=True):
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(text.rstrip("\n") + "\n")
    settings = [word.removeprefix("--set=") for word in words if word.startswith("--set=")]
    native = [word for word in words if not word.startswith("--set=")]
    native += "--cores=2", "--scheduler=greedy", *(["--config", *settings] if settings else ())

    real = forked("snakemake", theirs, *native)
    assert bool(real.status) == fails, real.text
    reply = forked("jobyard", ours, "run", "Snakefile", "--cores=2", *words)
    assert reply.status in ((1, 2) if fails else (0,)), reply.text
    assert not re.search("^Traceback", reply.text, re.M), reply.text
    assert contents(ours) == contents(theirs), reply.text
    if not fails and name not in NEVER_FINISHED:
        assert_idle(forked("snakemake", ours, "-n", *native))
        for folder in ours, theirs:
            assert_idle(forked("jobyard", folder, "run", "--cores=2", *words))
        assert contents(ours) == contents(theirs)
