"""Who the dashboard answers, what both commands refuse, and what needs no browser."""

import re
import signal
import stat

import msgspec
import psutil
from support.endings import GATED
from support.pages import Dashboard
from support.project import until

from jobyard.exercise.records import Cell, Sample, Status, SweepResult
from jobyard.web.pages import Pages
from jobyard.web.rule_graph import lay_out
from jobyard.web.snapshot import Snapshot


def test_only_its_owner_can_use_it_and_it_needs_no_controller(project):
    project.workflow(f'wf.job("long", shell={GATED!r})')
    run = project.start()
    until(lambda: project.lines("started"))
    run.kill()
    web = Dashboard(project)
    cancel = '{"action": "cancel", "jobs": ["long"]}'
    for path, headers, body in [
        ("/", {}, None),
        ("/?token=%C3%A9", {}, None),
        ("/jobs", {"Authorization": f"Bearer {web.token[:-1]}"}, None),
        ("/text?id=long&attempt=1", {}, None),
        ("/job?id=long", {"Cookie": f"token={web.token}"}, None),
        ("/sections", web.bearer | {"Host": f"localhost.example.org:{web.port}"}, None),
        (f"/steer?token={web.token}", {}, cancel),
        ("/steer", web.bearer | {"Origin": "null"}, cancel),
        ("/steer", web.bearer | {"Origin": f"http://127.0.0.1:{web.port + 1}"}, cancel),
    ]:
        status, text, _ = web.request(path, headers, body)
        assert status == 403 and "long" not in text, (path, headers)
    status, text, headers = web.request(f"/?token={web.token}", {"Host": "localhost:9"})
    assert status == 200 and "No controller is running" in text
    assert "Set-Cookie" not in headers and "frame-ancestors" in headers["Content-Security-Policy"]

    process = psutil.Process(web.server.pid)
    listening = [one.laddr for one in process.net_connections() if one.status == "LISTEN"]
    assert listening == [("127.0.0.1", web.port)]
    assert web.token not in str([process.cmdline(), process.environ()])
    files = [path for path in project.path.parent.rglob("*") if path.is_file()]
    [log] = [path for path in files if web.token.encode() in path.read_bytes()]
    assert stat.S_IMODE(log.stat().st_mode) == 0o600
    assert "--port" in project.jobyard("web", "--port", web.port, expect=2).stderr

    assert web.request("/jobs?page=last", web.bearer)[0] == 400
    assert web.request("/steer", web.bearer, "{")[0] == web.steer("delete", "long")[0] == 400
    assert web.get("/job", id="none") is None and web.get("/jobs", page=99)["total"] == 1
    assert web.steer("release", "long") == (200, '"Nothing to release."')
    assert web.steer("hold", "long") == (200, '"Held long."')
    assert project.states() == {"long": "held"}
    web.server.signal(signal.SIGINT)
    assert web.server.finish(expect=130).count(web.token) == 1


def test_a_report_replaces_only_a_report(project):
    assert "nothing has run" in project.jobyard("report", expect=2).stderr
    project.workflow('wf.job("one", shell="true")')
    project.run()
    assert "not a report" in project.jobyard("report", "-o", "workflow.py", expect=2).stderr
    assert "wf.job" in project.read("workflow.py")
    assert "cannot write" in project.jobyard("report", "-o", "workflow.py/a", expect=2).stderr
    project.write("again", project.jobyard("report", "-o", "-").stdout)
    project.jobyard("report", "-o", "again")


def test_rules_that_form_a_loop_are_laid_out_without_overlap():
    graph = lay_out({"a": ["c"], "b": ["a", "b"], "c": ["b"], "d": ["a"], "e": ["a", "c"]})
    a, b, c, d, e = graph.boxes
    assert sorted(graph.loops) == [("b", "b"), ("c", "a")] and len(graph.arrows) == 5
    assert a.x < b.x == d.x < c.x < e.x and abs(b.y - d.y) > b.height


def test_a_large_sweep_shows_its_worst_resources_first(project, monkeypatch):
    for name in "XDG_CONFIG_HOME", "XDG_STATE_HOME":
        monkeypatch.setenv(name, project.env[name])

    def sample(n, minute):
        status = Status.TIMEOUT if n == 140 and minute else Status.PASS
        return Sample(n, f"n{n}", status, seconds=60.0 if n == 7 else 1.0)

    for minute, size in enumerate([151, 150]):
        name = f"2031-05-17_10-0{minute}"
        cells = [Cell.of(f"rack{n}", "cpu", [sample(n, minute), sample(0, 0)]) for n in range(size)]
        result = SweepResult(name, "hpc", minute, minute + 1, cells, ["n999"])
        project.write(f"working/{name}/result.json", msgspec.json.encode(result).decode())
    monkeypatch.chdir(project.path)
    html = Pages(Snapshot(), "working", live=False).sections()["exerciser"]
    text = " ".join(re.sub("<.*?>", " ", html).split())
    assert "Resource cpu rack140 timeout 1/2 was pass passed 1 of 2 rack0 pass 2/2" in text
    assert "And 50 more resources" in text and "n7 , cpu: 1m against 1s" in text
    assert "before: rack150." in text and "excluded them: n999." in text
