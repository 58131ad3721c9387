"""The contract for moving a job's files, on each route that needs no server."""

import os
import shutil
import signal

import psutil
import pytest
from support.pools import Pool
from support.project import until
from support.site_runs import on
from support.transfers import CopyContract, Route, TransferContract

from jobyard.channel.contact import CONTACT


class ToSandbox(Route):
    def start(self, project):
        run = super().start(project)
        until((project / CONTACT).exists)
        (elsewhere := project.path.with_name("elsewhere")).mkdir(exist_ok=True)
        shutil.copy(project / CONTACT, elsewhere)
        project.start("-C", elsewhere, "--contact", "contact.json", command="worker")
        return run


class TestSharedFiles(TransferContract):
    @pytest.fixture
    def route(self):
        return Route(is_copied=False, keeps_links=True)


class TestCopies(CopyContract):
    @pytest.fixture(params=["buffer", "node-local buffer", "URL", "channel", "storage"])
    def route(self, request, project, tmp_path):
        match request.param:
            case "URL":
                return Route(prefix=f"file://{project.path}/", keeps_links=True)
            case "channel":
                return ToSandbox(("--on", "workers", "-o", "listen=127.0.0.1"))
            case "storage":
                request.getfixturevalue("queue")
                return Route(on("fake", storage=f"file://{tmp_path}/bucket"))
        Pool(project, node_local=request.param != "buffer", capacity="40M")
        return Route(keywords="scratch='30M'", keeps_links=True)


@pytest.mark.parametrize("way", ["channel", "storage"])
def test_the_users_own_code_travels_undeclared(project, queue, tmp_path, way):
    project.write("bin/step", '#!/bin/sh\npython3 -B scripts/a.py "$1"; pwd\n')
    (project / "bin/step").chmod(0o755)
    project.write("scripts/a.py", "import b, sys; print(b.X, open(sys.argv[1]).read())")
    project.write("scripts/b.py", "X = 1")
    project.write("a.yaml", "set")
    project.write("helpers.py", "def where():\n    import late\n    return late.__file__")
    project.write("late.py")
    project.workflow("""
        import helpers, os
        wf.job("command", output="a", shell="bin/step a.yaml > a")
        wf.job("names", output="c", shell="cat a > c")

        @wf.rule("function", output="b")
        def function(job):
            job.output[0].write_text(f"{os.path.exists('helpers.py')} {os.path.exists('late.py')}")
            helpers.where()
    """)
    route = ToSandbox(("--on", "workers", "-o", "listen=127.0.0.1"))
    if way == "storage":
        route = Route(on("fake", storage=f"file://{tmp_path}/bucket"))
    route.start(project).finish()
    said, folder = project.lines("a")
    assert (said, project.read("b")) == ("1 set", "True True") and folder != str(project.path)
    assert project.read("c") == project.read("a")


FREEZE_AT_THE_DELETION = """
    import os, signal, sys

    def freeze(event, given):
        if event == "os.remove" and str(given[0]).endswith("out") and os.path.exists("freeze"):
            os.unlink("freeze")
            os.kill(os.getpid(), signal.SIGSTOP)

    sys.addaudithook(freeze)
    wf.job("only", input="source", output="out", shell="cp source out")
"""


def test_a_replaced_controller_cannot_make_room_for_a_copy(project, queue, tmp_path):
    site = on("fake", storage=f"file://{tmp_path}/bucket")
    project.workflow(FREEZE_AT_THE_DELETION)
    project.write("source", "first")
    project.run(*site)
    project.write("source", "second")
    project.write("freeze")
    frozen = project.start(*site)
    until(lambda: psutil.Process(frozen.pid).status() == psutil.STATUS_STOPPED)
    (lease,) = project.path.glob(".jobyard/lease/[0-9]*")
    lease.write_text("far-away another-boot 1 4242 1")
    os.utime(lease, (0, 0))
    project.run(*site)
    frozen.signal(signal.SIGCONT)
    assert "another controller has taken this folder over" in frozen.finish(expect=1)
    assert project.read("out") == "second"
