"""Today's Jobyard opens all that earlier ones wrote, and refuses what a later one might."""

import contextlib
import json
import os
import sqlite3
import subprocess
from collections import Counter
from pathlib import Path

import pytest
from support import interface

from jobyard.model.messages import FORMAT, Header
from jobyard.system.mailbox import frame

HERE = Path(__file__).parent
VERSIONS = sorted((HERE / "versions").glob("*.tar.xz"))
LIST = HERE / "interface.txt"


def unpack(archive, project):
    subprocess.run(["tar", "-xf", archive, "-C", project.path.parent], check=True)
    for lease in project.path.glob(".jobyard/lease/*"):
        os.utime(lease, (0, 0))  # long silent, whatever this machine's clock says
    return project.path.parent


def cut_to(old, new):
    """`new`, less the fields that have been added since `old`."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: cut_to(old[key], new[key]) for key in old if key in new}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(cut_to, old, new))
    return new


@pytest.mark.parametrize("archive", VERSIONS, ids=lambda path: path.name.partition(".")[0])
def test_a_folder_says_what_it_said_and_goes_on_where_it_stopped(project, archive):
    root = unpack(archive, project)
    said = json.loads((root / "answers.json").read_text())
    says = json.dumps(interface.ask(project, said)).replace(str(root), "/mnt")  # where it was made
    assert cut_to(said, json.loads(says)) == said
    ran = len(project.lines("ran"))

    def has_run():
        return Counter(project.lines("ran")[ran:])

    project.write("mended")
    project.run("-k", expect=1)
    assert has_run() == {"failing": 1, "child": 1}
    assert project.jobs()["unseen"]["attempts"] == 1
    project.jobyard("release", "held")
    project.run()
    project.run("commands.txt")
    assert has_run() == {"failing": 1, "child": 1, "held": 1}

    project.write("texts/a.txt", "one two four\n")
    project.run()
    assert project.read("total.txt") == "10"
    assert project.read("staged.txt") == "one two four\nthree\n"
    assert (has_run()["size"], has_run()["read"]) == (1, 0)


def test_the_receipts_alone_still_prove_what_is_done(project):
    unpack(VERSIONS[0], project)
    for path in project.path.glob(".jobyard/state.*"):
        path.unlink()
    ran = len(project.lines("ran"))
    project.run("-k", expect=1)
    # What `split` decided was kept by the store alone, as its temporary folder has been deleted.
    assert set(project.lines("ran")[ran:]) == {"failing", "child", "split"}


def make_newer(path):
    if path.suffix == ".db":
        with contextlib.closing(sqlite3.connect(path)) as database:
            database.execute("PRAGMA user_version = 99")
    elif path.suffix in (".journal", ".inbox"):
        path.write_bytes(frame(Header(FORMAT + 1)) + path.read_bytes().partition(b"\n")[2])
    else:
        path.write_text(json.dumps({"format": 99, "all": "else may have changed"}))


@pytest.mark.parametrize(
    "files, command",
    [
        ("project/.jobyard/state.db", "run"),
        ("project/.jobyard/allocations/*/*.journal", "run"),
        ("project/.jobyard/allocations/*/*.inbox", "run"),
        ("pool/.jobyard-ledger/*", "buffer create other --size 1M"),
        ("state/jobyard/nodes/*/*.json", "nodes admit n3 --on slurm"),
        ("project/working/*/result.json", "exercise --last"),
        ("project/working/*/sweep.json", "exercise --flush-all --block-run"),
    ],
)
def test_a_newer_format_is_refused_and_left_as_it_is(project, files, command):
    paths = list(unpack(VERSIONS[-1], project).glob(files))
    for path in paths:
        make_newer(path)
    before = [path.read_bytes() for path in (project / "ran", *paths)]
    reply = project.jobyard(*command.split(), expect=2)
    assert "from a newer Jobyard" in reply.stderr and "Upgrade" in reply.stderr
    assert [path.read_bytes() for path in (project / "ran", *paths)] == before


def test_the_interface_only_grows_and_only_through_its_list(project, tmp_path_factory):
    unpack(VERSIONS[-1], project)
    answers = interface.ask(project, interface.RECOLLECTIONS + interface.OTHER_QUESTIONS)
    today = interface.names_and_flags() | interface.fields_of(answers)
    listed = set(LIST.read_text().splitlines())
    gone = "\n".join(sorted(listed - today))
    assert not gone, f"Removed or changed, in the code or in the docs:\n{gone}"
    whole = tmp_path_factory.mktemp("interface") / LIST.name
    whole.write_text("\n".join(sorted(today)) + "\n")
    added = "\n".join(sorted(today - listed))
    assert not added, f"If these are to be public for good, run `cp {whole} {LIST}`:\n{added}"
