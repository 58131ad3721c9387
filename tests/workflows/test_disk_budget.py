"""`--disk`, `--order`, `simulate` and WfFormat, through the command line."""

import json
import re
import shutil

import pytest
from support.disk import MEASURE, pairs, peak
from support.project import until


def test_producers_cannot_fill_the_disk(project):
    """They could all run before any consumer."""
    project.workflow(pairs(size='"1000B"'))
    for flags in ["-n"], []:
        reply = project.run("--disk", 999, *flags, expect=2)
        assert not (project / "tmp").exists()
    smallest = re.search(r"smallest budget found is (\S+)", reply.text)[1]
    project.run("-n", "--disk", smallest)
    project.run("-j4", "--disk", "2.5K")
    assert peak(project) <= 2000 and not list((project / "tmp").iterdir())

    project.workflow(pairs())  # now from memory
    assert "1000 bytes" in project.run("--force", "make", "--disk", 10, expect=2).text
    project.run("-j1", "--force", "use", "--order", "disk")
    assert peak(project) == 1000
    for folder in ".jobyard", "out":  # a consumer that is remembered as slow would go early
        shutil.rmtree(project / folder)
    project.run("-j1")
    assert peak(project) == 6000


def test_unknown_sizes_are_learnt_and_a_job_may_write_more_than_it_declares(project):
    project.workflow(pairs())
    assert "no declared or remembered size" in project.run("-j4", "--disk", 2000).stderr
    assert peak(project) <= 2000
    project.workflow(pairs(size="lambda job: 100 + int(job.wildcards.n)"))
    text = project.run("-j1", "--force", "make", "--disk", 2000).stderr
    assert len(re.findall(r"wrote 1000B to tmp/\d, but declares 10\dB", text)) == 1


def test_failures_keep_to_the_budget(project):
    fails = "test {wildcards.n} != 1 -o -e fixed"
    project.workflow(pairs(size=1000, make=fails, use="test {wildcards.n} != 2 -o -e fixed"))
    project.run("-j4", "-k", "--retries", 1, "--disk", 2000, expect=1)
    left = {name for name, state in project.states().items() if state != "done"}
    assert left == {"make[n=1]", "use[n=1]", "use[n=2]"} and peak(project) <= 2000

    # tmp/2 is all that fits, and its reader keeps failing.
    assert "Nothing more can start" in project.run("-k", "--disk", 1000, expect=1).stderr
    project.run("-k", expect=1)  # with no budget, tmp/1 is set aside
    assert "`jobyard clean` frees the 1000B" in project.run("--disk", 1000, expect=2).stderr
    project.jobyard("clean")
    project.write("fixed")
    project.write("usage")
    project.run("-j4", "--disk", 1000)
    assert peak(project) == 1000


def test_why_explains_the_wait_and_a_new_controller_counts_what_is_out(project):
    project.workflow(pairs(size=1000, use="until test -e go; do sleep 0.02; done"))
    first = project.start("-j4", "--disk", 1000)
    until(lambda: project.states().get("use[n=0]") == "running")
    wait = project.json("why", "make[n=3]")["jobs"][0]["wait"]
    assert "waits for disk space" in wait and "use[n=0]" in wait
    first.kill()
    second = project.start("-j4", "--disk", 1000)
    project.write("go")
    second.finish()
    assert peak(project) == 1000


@pytest.mark.parametrize("make", ["true", "printf $$ | dd of={output} conv=notrunc status=none"])
def test_producers_that_are_brought_back_keep_to_the_budget(project, make):
    """The readers rerun only once `setting` turns out to have changed."""
    setting = 'wf.job("setting", input="a", output="b", shell="cp a b")\n'
    project.workflow(setting + pairs(size=1000, make=make, also="b"))
    project.write("a", "1")
    project.run()
    project.write("a", "2")
    project.write("usage")
    project.run("--disk", 999, expect=2)
    project.run("-j4", "--disk", 1000)
    assert len(project.lines("usage")) == 6 and peak(project) == 1000


def test_a_run_is_simulated_and_so_is_its_export(project):
    project.workflow(pairs(size=1000) + 'wf.job("last", shell="true", after="use")')
    assert "No time is remembered for 13 jobs" in project.jobyard("simulate").stderr
    assert project.json("simulate", "--cores=1")["peak_bytes"] == 6000
    project.run()
    project.write("run.json", project.jobyard("history", "--wfformat").stdout)
    tasks = json.loads(project.read("run.json"))["workflow"]["specification"]["tasks"]
    ids = [one for t in tasks for key in ("parents", "children", "inputFiles") for one in t[key]]
    assert all(re.fullmatch(r"[0-9a-zA-Z_.-]+", one) for one in ids)  # as the schema demands
    assert {task["name"] for task in tasks} == set(project.states())
    work = sum(one["wall"] for one in project.history())
    # A consumer that happened to be slow goes before some producers, which lowers the peak.
    for flags, most in ([], 6000), (["--order=disk"], 1000), (["--disk=2000"], 2000):
        own, exported = (
            project.json("simulate", file, "--cores=1", *flags)
            for file in ("workflow.py", "run.json")
        )
        assert own["makespan"] == exported["makespan"] == pytest.approx(work, abs=0.02)
        assert min(most, 2000) <= own["peak_bytes"] == exported["peak_bytes"] <= most
        assert [name[:3] for name in own["critical_path"]] == ["mak", "use", "las"]
    assert "1000 bytes" in project.jobyard("simulate", "run.json", "--disk=5", expect=2).stderr


def trace(**changes):
    tasks = [
        {"name": "a", "id": "a", "parents": [], "children": ["b"], "outputFiles": ["f"]},
        {"name": "b", "id": "b", "parents": ["a"], "children": [], "inputFiles": ["f"]} | changes,
        {"name": "c", "id": "c", "parents": [], "children": []},
    ]
    runs = [{"id": n, "runtimeInSeconds": s} for n, s in {"a": 2, "b": 3.5, "c": 4}.items()]
    specification = {"tasks": tasks, "files": [{"id": "f", "sizeInBytes": 7}]}
    workflow = {"specification": specification, "execution": {"tasks": runs}}
    return json.dumps({"schemaVersion": "1.5", "workflow": workflow}, indent=1)


def test_traces_good_and_bad(project):
    (project / "T.JSON").write_bytes(trace().replace("\n", "\r\n").encode("utf-8-sig"))
    found = project.json("simulate", "T.JSON", "--cores", 2)
    assert (found["makespan"], found["peak_bytes"], found["critical_path"]) == (5.5, 7, ["a", "b"])
    assert "3 jobs on 1 core: 9.5s" in project.jobyard("simulate", "T.JSON", "-j1").stdout
    for text, problem in {
        trace()[:-9]: "not a trace",
        trace().replace("1.5", "1.4"): "WfFormat 1.4",
        trace().replace("3.5", "-1"): "runtimeInSeconds",
        trace(children=["a"]): "form a cycle",
        trace(parents=["z"]): "'z', which is no task",
        trace(outputFiles=["f"]): "both 'a' and 'b' write 'f'",
    }.items():
        project.write("bad.json", text)
        error = project.jobyard("simulate", "bad.json", expect=2).stderr
        assert problem in error and "bad.json" in error


def test_a_graph_that_grows_keeps_room_for_the_jobs_to_come(project):
    """The four splits alone would fit, and leave no room for what they decide."""
    project.workflow(f"""
        wf.rule("split", output=temp(directory("tmp/{{s}}.d"), size=200), decides=True,
                shell="mkdir {{output}}; cd {{output}}; head -c 100 /dev/zero | tee 1 >2")
        wf.rule("part", input="tmp/{{s}}.d/{{n}}", output=temp("tmp/{{s}}-{{n}}.out", size=300),
                shell="head -c 300 /dev/zero >{{output}}; " + {MEASURE!r})

        def parts(wildcards):
            found = glob_wildcards(wf.outputs_of("split", s=wildcards.s)[0] / "{{n}}").n
            return expand("tmp/{{s}}-{{n}}.out", s=wildcards.s, n=found)

        wf.rule("gather", input=parts, output="out/{{s}}", shell="cat {{input}} >{{output}}")
        wf.target(expand("out/{{s}}", s=list("abcd")))
    """)
    assert "not yet known" in project.jobyard("simulate").stderr
    project.run("-j4", "--disk", 1000)
    assert 800 <= peak(project) <= 1000 and len(project.history()) == 16
    found = project.json("simulate", "--disk", 800)
    assert (found["jobs"], found["peak_bytes"]) == (16, 800)


def test_a_pipeline_gets_its_room_at_once_and_the_pipe_takes_none(project):
    project.workflow(f"""
        wf.rule("write", output=[pipe("pipe{{n}}"), temp("tmp/{{n}}.a", size=100)],
                shell="head -c 100 /dev/zero | tee {{output[1]}} > {{output[0]}}")
        wf.rule("read", input="pipe{{n}}", output=temp("tmp/{{n}}.b", size=100),
                shell="cat {{input}} > {{output}}; " + {MEASURE!r})
        wf.rule("use", input="tmp/{{n}}.b", output="out/{{n}}", shell="cp {{input}} {{output}}")
        wf.target(expand("out/{{n}}", n=range(3)))
    """)
    assert "(200 bytes)" in project.run("-j4", "--disk", 199, expect=2).stderr
    assert not project.run("-j4", "--disk", 200).stderr
    assert peak(project) == project.json("simulate", "-j4", "--disk", 200)["peak_bytes"] == 200


def test_a_deleted_file_is_made_early_if_only_that_fits(project):
    project.workflow(f"""
        made = {{"shell": "head -c 100 /dev/zero > {{output}}; {MEASURE}"}}
        wf.rule("first", output=temp("tmp/first", size=100), **made)
        wf.rule("second", input="tmp/first", output=temp("tmp/second", size=100), **made)
        wf.rule("side", input="source", output=temp("tmp/side", size=100),
                shell="cp source {{output}}")
        wf.job("last", input=["tmp/second", "tmp/side"], output="last", shell="cp tmp/side last")
    """)
    for text in "a" * 100, "b" * 100:
        project.write("source", text)
        project.run("--disk", 200)
        assert project.read("last") == text and peak(project) == 200


def test_the_files_that_until_keeps_count(project):
    project.workflow("""
        wf.rule("a", output=temp("t/{n}", size="1M"), shell="echo >{output}")
        wf.rule("b", input="t/{n}", output="o/{n}", shell="cp {input} {output}")
        wf.target(expand("o/{n}", n=range(4)))
    """)
    assert "Give --disk 4M" in project.run("--disk", "1M", "--until", "a", expect=2).text
    assert not (project / "t").exists()
    project.run("--disk", "4M", "--until", "a")
    assert len(list((project / "t").iterdir())) == 4
