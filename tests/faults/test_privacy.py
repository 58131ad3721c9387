"""Other users of the file system and of the machine cannot read the values of `env=`."""

import grp
import os
import stat
import struct

import psutil
import pytest
from support.faults import linux_only
from support.project import until

SECRET = "not a real 'token"
WORKFLOW = """
    import os
    os.umask(0o002)
    command = 'test "$TOKEN" = "$GIVEN"; touch a'
    wf.job("a", output="a", env={"TOKEN": os.environ["GIVEN"]}, shell=command)
"""


@pytest.fixture(autouse=True)
def workflow(project):
    project.env["GIVEN"] = SECRET
    project.workflow(WORKFLOW)


def mode_of(project):
    return stat.S_IMODE((project / ".jobyard").stat().st_mode) & 0o777


def give_to(project, group):
    try:
        os.chown(project.path, -1, grp.getgrnam(group).gr_gid)
    except (KeyError, PermissionError):
        pytest.skip(f"needs the right to give a folder to the group {group}")


def test_nothing_outside_the_closed_state_folder_has_the_value(project):
    project.path.chmod(0o775)
    project.write("jobyard.toml", '[notify]\nevents = "events.jsonl"\nuser_log = "user.log"\n')
    project.workflow(WORKFLOW.replace('output="a"', 'output="a", record="record.json"'))
    project.run()
    project.jobyard("report")
    assert mode_of(project) == 0o700
    files = [path for path in project.path.parent.rglob("*") if path.is_file()]
    holders = [path for path in files if b"not a real" in path.read_bytes()]
    assert holders and all(".jobyard" in path.parts for path in holders)


def test_the_value_is_on_no_command_line(project):
    project.workflow(WORKFLOW.replace("shell=", 'modules="m", shell='))
    project.write(
        "modules.sh", "module() { touch loading; until [ -e seen ]; do sleep 0.05; done; }"
    )
    project.env["BASH_ENV"] = str(project / "modules.sh")
    run = project.start()
    until((project / "loading").exists)
    lines = [" ".join(one.info["cmdline"] or ()) for one in psutil.process_iter(["cmdline"])]
    project.write("seen")
    run.finish()
    ours = [line for line in lines if "start.sh" in line]
    assert ours and not any(SECRET in line for line in ours)


@pytest.mark.parametrize("shortcut", [False, True])
def test_an_existing_state_folder_is_closed(project, shortcut):
    if shortcut:
        project.workflow("import jobyard.control.shortcut as s; s.holds = lambda *_: True")
        project.write("workflow.py", project.read("workflow.py") + "; wf.job('a', shell='true')")
    (project / ".jobyard").mkdir()
    (project / ".jobyard").chmod(0o755)
    project.run()
    assert mode_of(project) == 0o700


@pytest.mark.parametrize(
    ("group", "mode", "expected"),
    [
        (None, 0o2775, 0o770),
        (None, 0o2750, 0o750),
        ("daemon", 0o775, 0o770),
        ("daemon", 0o700, 0o700),
        ("users", 0o775, 0o700),
        ("users", 0o2775, 0o700),
    ],
)
def test_a_group_that_was_chosen_keeps_its_access(project, group, mode, expected):
    if group:
        give_to(project, group)
    elif grp.getgrgid(os.getgid()).gr_name in ("users", "staff"):
        pytest.skip("needs a primary group that is not everybody's")
    project.path.chmod(mode)
    project.run()
    assert mode_of(project) == expected
    if expected != 0o700:
        assert (project / ".jobyard").stat().st_gid == project.path.stat().st_gid
        assert (project / ".jobyard/state.db").stat().st_mode & stat.S_IWGRP


def test_a_folder_that_its_owner_closed_stays_closed(project):
    project.path.chmod(0o2775)
    (project / ".jobyard").mkdir(0o700)
    project.run()
    assert mode_of(project) == 0o700


@linux_only
def test_a_colleague_whom_an_acl_names_keeps_access(project):
    def acl(group, others):
        entries = [(1, 7, -1), (2, 7, 4242), (4, group, -1), (16, 7, -1), (32, others, -1)]
        return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *one) for one in entries)

    try:
        os.setxattr(project.path, "system.posix_acl_default", acl(5, 5))
    except OSError:
        pytest.skip("needs a file system with ACLs")
    project.run()
    assert os.getxattr(project / ".jobyard", "system.posix_acl_access") == acl(0, 0)
