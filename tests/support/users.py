"""Real users who share a project's folder through a group. Only root can stage that."""

import contextlib
import copy
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from support.project import JOBYARD, Project

GROUP = 64100


def as_user(project, uid, umask="002"):
    """The project, with every command run by that user, who needs no account."""
    (home := project.path.parent / f"home-{uid}").mkdir(exist_ok=True)
    os.chown(home, uid, uid)
    theirs = copy.copy(project)
    theirs.uid = uid
    theirs.env = project.env | dict.fromkeys(
        ("HOME", "XDG_STATE_HOME", "XDG_CONFIG_HOME"), str(home)
    )
    theirs.prefix = ["setpriv", f"--reuid={uid}", f"--regid={uid}", f"--groups={GROUP}"]
    theirs.command = [*theirs.prefix, "sh", "-c", f'umask {umask}; exec "$@"', "sh", *JOBYARD]
    return theirs


@contextlib.contextmanager
def shared_project():
    if os.getuid() or not shutil.which("setpriv"):
        pytest.skip("needs root and setpriv")
    with tempfile.TemporaryDirectory() as root:  # pytest's own are closed to others
        os.chmod(root, 0o755)
        project = Project(Path(root).resolve())
        os.chown(project.path, -1, GROUP)
        project.path.chmod(0o2775)
        probe = [*as_user(project, GROUP).command, "--version"]
        if subprocess.run(probe, cwd=root, capture_output=True).returncode:
            pytest.skip("needs a checkout that other users can read")
        try:
            yield project
        finally:
            project.close()
