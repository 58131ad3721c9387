"""The pages, through a real tunnel and of a sweep of real hosts."""

import os
import socket
import subprocess

from support.endings import GATED
from support.pages import Dashboard, words_of
from support.project import until
from support.sweeps import sweep

CONFIG = os.environ["TESTBED_SSH_CONFIG"]


def is_listening(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


def test_the_dashboard_through_a_tunnel_that_ends_on_another_port(project):
    project.workflow(f'wf.job("long", shell={"seq 500; " + GATED!r})')
    run = project.start()
    until(lambda: project.lines("started") and project.states() == {"long": "running"})
    web = Dashboard(project, "--port", 8470)
    assert "ssh -N -L 8470:127.0.0.1:8470 " in until(
        lambda: "ssh" in web.server.text and web.server.text
    )
    forward = "-N", "-L", "127.0.0.1:8471:127.0.0.1:8470", "-o", "ExitOnForwardFailure=yes"
    with subprocess.Popen(["ssh", "-F", CONFIG, *forward, "tb-plain"]) as tunnel:
        try:
            until(lambda: is_listening(8471))
            web.port = 8471
            web.bearer["Origin"] = "http://127.0.0.1:8471"
            assert web.request("/", {})[0] == 403
            assert "Running" in web.request(f"/?token={web.token}", {})[1]
            attempt = web.get("/job", id="long").partition('id="attempt-')[2].partition('"')[0]
            whole = web.request(f"/text?id=long&attempt={attempt}", web.bearer)[1]
            assert whole.split() == [str(n) for n in range(1, 501)]
            assert web.steer("cancel", "long") == (200, '"Cancelled long."')
        finally:
            tunnel.terminate()
    run.finish(expect=1)
    assert project.states() == {"long": "cancelled"}


def test_a_matrix_with_an_unreached_a_slow_and_a_vanished_host(project):
    project.write("t/io/run.sh", '#!/bin/sh\n#SBATCH -n 1\n[ -z "$TESTBED_NOISY" ] || sleep 6\n')
    site = "io", "-t", "t", "--on", "ssh", "-o", f"ssh_config={CONFIG}", "-o"
    sweep(project, *site, "hosts=tb-plain,tb-jumped")
    sweep(project, *site, "hosts=tb-plain,tb-noisy,tb-absent", "--max-idle", "60s", expect=1)
    shown = words_of(Dashboard(project).get("/sections")["exerciser"])
    assert "Resource io tb-absent unreached" in shown and "tb-plain pass" in shown
    assert "Far slower than their peers tb-noisy , io: " in shown
    assert "Gone since the sweep before: tb-jumped." in shown
    assert shown in words_of(project.jobyard("report", "-o", "-").stdout)
