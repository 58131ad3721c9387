"""Faults that the campaign has found, with real processes."""

import os
import shutil
import signal
import subprocess
import sys

import psutil
from support.faults import is_running, linux_only
from support.pools import Pool, gate
from support.project import until

from jobyard.model.messages import Entry, Orders, Returned
from jobyard.model.order import Executable, Order
from jobyard.model.resources import Resources
from jobyard.system.mailbox import Reader, Writer

SCATTER = """
    wf.rule("split", output=temp(directory("chunks")), decides=True,
            shell="test ! -e fail; mkdir {output}; touch {output}/a {output}/b")
    wf.rule("part", input="chunks/{n}", output=PART, shell="echo {wildcards.n} >>ran; >{output}")

    def parts(_):
        return expand("parts/{n}", n=glob_wildcards(wf.outputs_of("split")[0] / "{n}").n)
"""


def test_a_folder_that_is_made_again_unchanged_reruns_no_other_reader(project):
    project.workflow(
        SCATTER.replace("PART", '"parts/{n}"')
        + '    wf.job("gather", input=parts, output="all", shell=">{output}")\n'
    )
    project.run()
    (project / "parts/a").unlink()
    project.run()
    assert "Nothing to do" in project.run().text
    assert sorted(project.lines("ran")) == ["a", "a", "b"]


def test_a_growing_graph_makes_again_what_it_had_found_up_to_date(project):
    project.workflow(
        SCATTER.replace("PART", 'temp("parts/{n}")')
        + '    wf.rule("gather", input=parts, output=temp("all"), shell=">{output}")\n'
        + '    wf.job("last", input=["all", "source"], output="last", shell="cp source {output}")\n'
    )
    project.write("source", "old")
    project.run()
    project.write("source", "new")
    project.write("fail")
    project.run(expect=1)
    (project / "fail").unlink()
    project.run()
    assert project.read("last") == "new"


def test_a_lost_store_reruns_no_job_whose_temporary_output_was_staged_out(project, tmp_path):
    (tmp_path / "pool").mkdir()
    project.write("jobyard.toml", f'[pools.fast]\npath = "{tmp_path}/pool"\ncapacity = "1M"\n')
    project.workflow("""
        wf.rule("a", output=temp("a"), scratch="1K", shell="echo a >>ran; >{output}")
        wf.job("b", input="a", output="b", shell="echo b >>ran; >{output}")
    """)
    project.run()
    (project / ".jobyard/state.db").unlink()
    project.run("--output-wait", "1s")
    assert project.lines("ran") == ["a", "b"]


def test_a_pipeline_that_ended_unseen_and_became_stale_runs_again(project):
    project.workflow("""
        wf.rule("w", input="source", output=pipe("stream"),
                shell="touch began; until [ -e go ]; do sleep 0.05; done; cat source >{output}")
        wf.job("r", input="stream", output="copy", on_exit={9: "hold"}, shell="cat stream >copy")
    """)
    project.write("source", "old")
    run = project.start("-j", 2)
    until((project / "began").exists)
    run.kill()
    project.write("go")
    until(lambda: not project.workers())
    project.write("source", "newer")
    project.run("-j", 2, seconds=60)
    assert project.read("copy") == "newer"


@linux_only
def test_a_job_is_not_done_if_its_last_writer_is_ended_with_its_worker(project):
    project.workflow("""
        wf.job("a", output="out", shell="if [ -e pids ]; then echo whole >out; else "
               "echo half >out; sleep 100 & echo $$ $! >pids; fi")
    """)
    run = project.start("--output-wait", "100s")
    until(lambda: project.lines("pids"))
    shell, writer = map(int, project.read("pids").split())
    until(lambda: not psutil.pid_exists(shell))
    [worker] = project.workers()
    switches = worker.num_ctx_switches().voluntary
    until(lambda: worker.num_ctx_switches().voluntary > switches + 1)  # it has seen the writer
    until(lambda: worker.status() == psutil.STATUS_SLEEPING)
    worker.suspend()
    worker.terminate()
    os.kill(writer, signal.SIGTERM)
    until(lambda: not is_running(writer))
    worker.resume()
    run.finish()
    assert project.read("out") == "whole\n"


def test_a_worker_gives_back_the_orders_of_a_controller_that_was_replaced(project):
    project.write(".jobyard/lease/2")
    project.write(".jobyard/allocations/a/0.inbox")
    inbox = Writer(str(project / ".jobyard/allocations/a/0.inbox"))
    for lease in 1, 2:
        order = Order(lease, "job", "job", 1, Executable(f"echo {lease} >>ran"), Resources())
        inbox.add(Orders([order], last=lease == 2, lease=lease))
    inbox.flush()
    subprocess.run([sys.executable, "-m", "jobyard.worker", "a/0"], cwd=project.path, check=True)
    assert project.lines("ran") == ["2"]
    assert Returned([1]) in Reader(inbox.path.replace(".inbox", ".journal"), Entry).read()


def test_an_old_receipt_does_not_answer_for_a_parent_that_has_run_since(project):
    project.workflow("""
        wf.rule("a", input="source", output="a",
                shell="touch began; until [ -e go ]; do sleep 0.05; done; cp source a")
        wf.job("b", input="a", output="b", on_exit={9: "hold"}, shell="cp a b")
    """)
    project.write("source", "old")
    project.write("go")
    project.run()
    for name in "began", "go":
        (project / name).unlink()
    project.write("source", "newer")
    run = project.start()
    until((project / "began").exists)
    run.kill()
    for path in project.path.glob(".jobyard/state.db*"):
        path.unlink()
    run = project.start()
    until(lambda: "to run" in run.text)
    project.write("go")
    run.finish()
    assert project.read("b") == "newer"


def test_an_exit_that_its_policy_rejects_is_no_success_when_a_parent_reruns(project):
    project.workflow("""
        wf.rule("a", input="source", output="a", shell="echo same >a")
        wf.job("b", input="a", output="b", on_exit={0: "hold"},
               shell="touch began; until [ -e go ]; do sleep 0.05; done; cp a b")
    """)
    project.write("source", "old")
    run = project.start()
    until((project / "began").exists)
    run.kill()
    project.write("go")
    until(lambda: not project.workers())
    project.write("source", "newer")
    assert "held" in project.run(expect=1).text


def test_a_receipt_that_is_judged_before_its_job_is_found_reruns_nothing(project):
    project.workflow(
        SCATTER.replace("PART", '"parts/{n}", on_exit={9: "hold"}')
        + '    wf.job("gather", input=parts, output="all", shell=">{output}")\n'
    )
    project.run()
    (project / ".jobyard/state.db").unlink()
    project.run()
    assert sorted(project.lines("ran")) == ["a", "b"]


def test_an_old_success_deletes_no_checkpoint_of_a_later_attempt(project):
    project.workflow("""
        wf.job("a", input="source", output="out", shell="cp source {checkpoint}/state; "
               "touch saved; until [ -e go ]; do sleep 0.05; done; cp {checkpoint}/state out")
    """)
    project.write("source", "old")
    project.write("go")
    project.run()
    for name in "saved", "go":
        (project / name).unlink()
    project.write("source", "newer")
    run = project.start()
    until((project / "saved").exists)
    run.kill()
    for path in project.path.glob(".jobyard/state.db*"):
        path.unlink()
    run = project.start()
    until(lambda: "adopted" in run.text)
    project.write("go")
    run.finish()
    assert project.read("out") == "newer"


def test_a_staged_buffer_that_has_gone_is_staged_again(project):
    pool = Pool(project)
    project.write("source", "data")
    project.workflow(f"""
        wf.job("first", priority=1, shell="{gate("first")}")
        wf.job("a", input="source", output="out", scratch="1M", shell="cp {{input}} {{output}}")
    """)
    run = project.start("-j1")
    until(lambda: pool.states() == {"a": "staged_in"})
    shutil.rmtree(*pool.path.glob("job-*"))
    project.write("go")
    run.finish()
    assert project.read("out") == "data"
