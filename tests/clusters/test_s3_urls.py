"""URLs among inputs and outputs, on a real S3 server."""

import os
import socket
import socketserver
import threading

import pytest
import s3fs
from support.project import until
from support.site_runs import PATIENCE, await_events, causes, gated, ran_once


@pytest.fixture
def s3():
    return s3fs.S3FileSystem(use_listings_cache=False)


@pytest.fixture
def root():
    return f"s3://{os.environ['TESTBED_S3_BUCKET']}/{os.urandom(4).hex()}"


@pytest.fixture
def requests(project):
    """The requests of the project's commands, which go through a relay."""
    seen, port = [], int(os.environ["AWS_ENDPOINT_URL"].rpartition(":")[2])

    def pump(source, sink, notes):
        while data := source.recv(1 << 16):
            notes += [line for line in data.split(b"\r\n") if line.endswith(b" HTTP/1.1")]
            sink.sendall(data)

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", port)) as server:
                threading.Thread(target=pump, args=[server, self.request, []], daemon=True).start()
                pump(self.request, server, seen)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as relay:
        relay.daemon_threads = True
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        project.env["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{relay.server_address[1]}"
        yield seen
        relay.shutdown()


def test_a_workflow_in_a_bucket(project, s3, root):
    odd = "b e'ch [1] çedar"
    s3.pipe_file(f"{root}/books/ash.txt", b"one two")
    s3.pipe_file(f"{root}/books/{odd}.txt", b"three")
    s3.pipe_file(f"{root}/total", b"someone else's")
    project.workflow(f"""
        root = {root!r}
        books = glob_wildcards(root + "/books/{{book}}.txt").book
        wf.rule("count", input=root + "/books/{{book}}.txt", output=temp(root + "/n/{{book}}"),
                shell="wc -w <{{input}} >{{output}}")
        wf.rule("gather", input=expand(root + "/n/{{book}}", book=books), shell='''
                mkdir {{output}}; cat {{input}} >{{output[0]}}/all
                cp {{input[0]}} {{output[0]}}''',
                output=[directory(root + "/tree/"), directory(root + "/empty")])

        @wf.rule("total", input=[root + "/tree/all", root + "/empty"],
                 output=[root + "/total", "n"])
        def total(job):
            assert not list(job.input[1].iterdir())
            for path in job.output:
                path.write_text(str(sum(map(int, job.input[0].read_text().split()))))

        wf.target("n")
    """)
    assert len(project.json("run", "-n")["jobs"]) == 4
    project.run()
    assert (s3.cat_file(f"{root}/total"), project.read("n")) == (b"3", "3")
    assert s3.find(f"{root}/n/") == []
    (kept,) = (name for name in s3.find(root) if ".kept-" in name)
    assert s3.cat_file(kept) == b"someone else's"
    assert sorted(os.listdir(project.path)) == [".jobyard", "n", "workflow.py"]
    assert not os.listdir(project / ".jobyard/scratch")

    s3.pipe_file(f"{root}/books/ash.txt", b"one two")
    assert "Nothing to do" in project.run(f"{root}/total").stdout
    s3.rm_file(f"{root}/books/ash.txt")
    s3.pipe_file(f"{root}/books/{odd}.txt", b"3 4 5 6")
    why = project.jobyard("why", f"{root}/n/{odd}").stdout
    assert f"input {root}/books/{odd}.txt changed" in why
    project.run()
    assert s3.cat_file(f"{root}/total") == b"4"
    assert sorted(map(os.path.basename, s3.find(f"{root}/tree"))) == ["all", odd]
    assert "deletes no URL" in project.jobyard("clean", "--outputs").stderr
    assert s3.exists(f"{root}/total") and not (project / "n").exists()


def test_planning_lists_in_bulk(project, s3, root, requests):
    s3.pipe({f"{root}/{side}/{n}/file": b"x" for side in ("in", "out") for n in range(200)})
    project.workflow(f"""
        wf.rule("one", input="{root}/in/{{n}}/file", output="{root}/out/{{n}}/file", shell="false")
        wf.target(expand("{root}/out/{{n}}/file", n=glob_wildcards("{root}/in/{{n}}/file").n))
    """)
    project.run("--touch")
    s3.pipe_file(f"{root}/in/77/file", b"y")
    s3.rm_file(f"{root}/out/150/file")
    requests.clear()
    assert {job["id"] for job in project.json("run", "-n")["jobs"]} == {"one[n=77]", "one[n=150]"}
    assert 0 < len(requests) <= 16, requests


def test_a_missing_bucket_is_named_before_any_job_runs(project):
    project.workflow("""
        wf.job("first", output="a", shell="touch a")
        wf.job("second", input="a", output="s3://absent/b", shell="cp a {output}")
    """)
    assert "the bucket 'absent' does not exist" in project.run(expect=2).stderr
    assert not (project / "a").exists()


def test_a_refused_upload_is_held_and_only_the_copy_is_repeated(project, s3, root):
    project.workflow(f"""
        wf.job("only", output=directory("{root}/tree"),
               shell="echo ran >>events; mkdir {{output}}; cd {{output}}; echo text >f; chmod 0 f")
    """)
    assert "Permission denied" in project.run(expect=1).text
    assert (project.states(), causes(project)) == ({"only": "held"}, ["stage_out"])
    (unreadable,) = project.path.glob(".jobyard/scratch/**/f")
    unreadable.chmod(0o644)
    project.jobyard("release", "only")
    project.run()
    assert s3.cat_file(f"{root}/tree/f") == b"text\n" and project.lines("events") == ["ran"]


@pytest.mark.exclusive
def test_an_outage_during_a_stage_out_costs_nothing(project, s3, root, as_root):
    command = gated(project, "only") + "; echo result >{output}"
    project.workflow(f"wf.job('only', output='{root}/out', shell={command!r})")
    run = project.start()
    await_events(project, "start only")
    as_root("down")
    try:
        project.write("only.go")
        until(lambda: "trying again" in project.jobyard("logs", "only").stdout, PATIENCE, 1)
        assert project.states() == {"only": "running"}
        run.kill()
    finally:
        as_root("up")
    project.run()
    assert s3.cat_file(f"{root}/out") == b"result\n" and ran_once(project, "only")
