"""`jobyard provenance`."""

import html
import json
import os
import shutil

import msgspec
import pytest
from blake3 import blake3
from rocrate.rocrate import ROCrate
from support.pages import Dashboard, words_of
from support.project import until

from jobyard.model.order import Executable, Order
from jobyard.model.resources import Resources

WORKFLOW = """
wf.config.setdefault("least", 1)
wf.rule("split", input="in/{s}.txt", output=temp("words/{s}"), env={"LC_ALL": "POSIX"},
        shell="tr ' ' '\\\\n' <{input} >{output}")
wf.rule("count", input="words/{s}", output="counts/{s}", params={"least": wf.config["least"]},
        shell="sh count.sh {params.least} <{input} >{output}")
wf.rule("total", input=["counts/a", "counts/b"], output="total", shell="cat {input} >{output}")
"""


@pytest.fixture
def done(project):
    project.write("in/a.txt", "x x y")
    project.write("in/b.txt", "z")
    project.write("count.sh", "sort | uniq -c | awk -v n=$1 '$1 >= n'\n")
    project.workflow(WORKFLOW)
    project.write("lab.yaml", "db: {password: hunter2, host: h}\nmax_tokens: 5\n")
    project.run("--config", "lab.yaml")
    return project


def digest(text):
    return blake3(text.encode()).hexdigest()


def steps(project, *names):
    return {step["job"]: step for step in project.json("provenance", *names)["steps"]}


def test_a_file_is_traced_through_temporary_files_with_like_steps_shown_once(done):
    found = done.json("provenance", "total")
    assert [step["rule"] for step in found["steps"]] == ["split", "count"] * 2 + ["total"]
    sources = {one["path"]: one["digest"] for one in found["sources"]}
    assert sources == {"in/a.txt": digest("x x y"), "in/b.txt": digest("z")}
    split, count = found["steps"][:2]
    assert count["command"] == "sh count.sh 1 <words/a >counts/a"
    assert count["inputs"][0]["steps"] == [split["id"]] and not (done / "words/a").exists()
    assert count["own_files"] == {"count.sh": digest(done.read("count.sh"))}
    assert count["programs"]["sort"]["path"] == os.path.realpath(shutil.which("sort"))
    assert (count["node"], count["started"]) == (
        (ran := done.history("counts/a")[0])["node"],
        ran["started"],
    )
    text = done.jobyard("provenance", "total").stdout
    assert text.startswith("total: made by 5 jobs, from 2 sources.")
    assert text.count("sh count.sh") == 1 and "2. count: 2 jobs, such as count[s=a]" in text
    assert all(word in text for word in ("least=1", "LC_ALL", 'db.host="h"', "max_tokens=5"))
    assert not any(word in text + json.dumps(found) for word in ("hunter2", "POSIX"))


@pytest.mark.parametrize("loses_store", [False, True])
def test_a_file_keeps_its_own_past_when_the_jobs_before_it_run_again(done, loses_store):
    done.write("in/a.txt", "new new")
    done.workflow(WORKFLOW.replace('"count"', '"tally"'))
    done.run("counts/a", "--set", "least=2")
    if loses_store:
        (done / ".jobyard/state.db").unlink()
        done.run("counts/a", "--set", "least=2")
    old, new = done.json("provenance", "total"), done.json("provenance", "counts/a")
    assert [one["sources"][0]["digest"] for one in (old, new)] == [
        *map(digest, ("x x y", "new new"))
    ]
    assert [one["steps"][1]["parameters"] for one in (old, new)] == [{"least": n} for n in "12"]
    if not loses_store:
        assert [one["runs"][0]["config"]["least"] for one in (old, new)] == [1, 2]


def test_steps_of_one_rule_that_differ_are_shown_apart(done):
    done.workflow(
        WORKFLOW.replace(
            '<{input} >{output}")\nwf.rule("total', '<{input} | rev >{output}")\nwf.rule("total'
        )
    )
    done.run("counts/b")
    text = done.jobyard("provenance", "counts").stdout
    assert "split: 2 jobs" in text and text.count("sh count.sh") == 2


def test_edits_touches_and_adoptions_are_not_passed_off_as_made(done):
    done.write("counts/b", "forged\n")
    assert "(changed since it was made)" in done.jobyard("provenance", "counts/b").stdout
    done.run()
    assert steps(done, "total")["total"]["inputs"][1]["note"] == "changed after it was made"
    done.run("--touch", "--set", "least=9")
    count = steps(done, "counts/a")["count[s=a]"]
    assert count["parameters"] == {"least": "1"} and "from 1 to 9" in count["note"]
    adopted = steps(done, "counts/b")["count[s=b]"]
    assert "adopted" in adopted["note"] and not adopted["command"]
    (done / "total").unlink()
    assert "(deleted since it was made)" in done.jobyard("provenance", "total").stdout
    assert "no job here has in/a.txt as" in done.jobyard("provenance", "in/a.txt", expect=2).text
    assert "Did you mean 'total'" in done.jobyard("provenance", "totl", expect=2).text


def test_folders_links_pipes_prerequisites_and_functions_are_followed(project):
    (project / "link").symlink_to("tree")
    project.workflow("""
        RATE = 0.5
        wf.job("unpack", output=directory("tree"), shell="mkdir tree; echo 1 >tree/f")
        wf.job("write", input="link/f", output=pipe("p"), shell="cat {input} >p")
        wf.job("read", input="p", output="all/x", shell="cat p >all/x")
        wf.job("prepare", shell="true")
        wf.job("other", output="other", shell="touch other")
        @wf.job("fit", input="all", output="model", after="prepare")
        def fit(job):
            job.output[0].write_text(str(RATE))
    """)
    project.run("-j2")
    assert list(steps(project, "model")) == ["unpack", "write", "read", "prepare", "fit"]
    assert list(steps(project, "link/f")) == ["unpack"]
    assert "RATE=0.5" in project.jobyard("provenance", "fit").stdout


def test_secrets_that_a_function_uses_are_hidden(project):
    project.workflow("""
        API_TOKEN, LOGIN, MAX_TOKENS = "hunter2", {"user": "me", "password": "hunter2"}, 9
        @wf.job("fetch", output="out", params={"secret": "hunter2"})
        def fetch(job):
            job.output[0].write_text(str(len([API_TOKEN, LOGIN, MAX_TOKENS, wf.config["token"]])))
    """)
    more = "db=postgres://me:hunter2@db/x", "db_pass=hunter2", "password=20481632"
    more += ("url=https://example.org/x?a=1&access_token=hunter2",)
    project.run("--set", "token=hunter2", *(word for one in more for word in ("--set", one)))
    assert "20481632" not in project.jobyard("provenance", "out").stdout
    assert "MAX_TOKENS=9" in project.jobyard("provenance", "out").stdout
    assert "hunter2" not in project.jobyard("provenance", "out", "--json").stdout


def test_a_run_that_joins_another_has_its_own_configuration(project):
    project.workflow("""
        name = wf.config["name"]
        wait = "touch began; until [ -e go ]; do sleep 0.05; done; " * (name == "slow")
        wf.job(f"make-{name}", output=name, shell=wait + "touch {output}")
        wf.job(f"copy-{name}", input=name, output=f"{name}.copy", shell="cp {input} {output}")
    """)
    first = project.start("-j2", "--set", "name=slow")
    until((project / "began").exists)
    project.run("-j2", "--set", "name=quick", "--until", "quick")
    project.write("go")
    first.finish()
    for name in "slow", "quick":
        assert project.json("provenance", name)["runs"][0]["config"] == {"name": name}
    assert not (project / "quick.copy").exists()


def test_the_pages_show_what_the_command_shows(done):
    _, *lines = done.jobyard("provenance", "total").stdout.splitlines()
    panel = Dashboard(done).get("/job", id="total")
    shown = html.unescape(words_of(panel))
    assert "Made by 5 jobs" in shown and "<in/a.txt" not in panel
    assert [line for line in lines if " ".join(line.strip("$ ").split()) not in shown] == []
    assert "count: 2 jobs, such as" in done.jobyard("report", "-o", "-").stdout


def test_a_crate_holds_the_result_and_its_code_and_meets_its_profile(done):
    original = done.read("workflow.py")
    done.write("workflow.py", original + "# later\n")
    done.jobyard("provenance", "total", "--ro-crate", "crate")
    assert sorted(os.listdir(done / "crate")) == [
        *("count.sh", "ro-crate-metadata.json", "total", "workflow.py")
    ]
    assert done.read("crate/workflow.py") == original
    assert "hunter2" not in done.read("crate/ro-crate-metadata.json")
    crate = ROCrate(done / "crate")
    root, workflow = crate.root_dataset, crate.mainEntity
    assert "https://w3id.org/ro/wfrun/workflow/0.5" in [one.id for one in root["conformsTo"]]
    assert all(root.get(name) for name in ("name", "description", "license", "datePublished"))
    assert set(workflow.type) == {"File", "SoftwareSourceCode", "ComputationalWorkflow"}
    assert workflow["programmingLanguage"].type == "ComputerLanguage"
    *jobs, run = root["mentions"]
    assert run["instrument"] is workflow and [one.id for one in run["result"]] == ["total"]
    given = {one["name"]: one for one in run["object"]}
    assert given["in/b.txt"]["identifier"] == "blake3:" + digest("z")
    assert given["least"]["exampleOfWork"] in workflow["input"]
    assert all(one["additionalType"] for one in workflow["input"])
    assert [job["instrument"].type for job in jobs] == ["SoftwareApplication"] * 5
    assert jobs[0]["result"][0] is jobs[2]["object"][0]

    assert "in the way" in done.jobyard("provenance", "total", "--ro-crate", "crate", expect=2).text
    done.write("count.sh", "edited")
    assert "count.sh" in done.jobyard("provenance", "total", "--ro-crate", "second").stderr
    assert not (done / "second/count.sh").exists()


@pytest.mark.parametrize(
    ("name", "values", "is_shown"),
    [
        ("params", "'hunter1', 1 to 'hunter2', 1", False),
        ("api_key", "'a to b' to 'c'", False),
        ("env KEY", "hunter1 to hunter2", False),
        ("db", "'x' to 'postgres://me:hunter2@db'", False),
        ("login", "{'password': 'hunter2'} to None", False),
        ("max_tokens", "5 to 9", True),
    ],
)
def test_a_stored_reason_is_read_without_its_secrets(name, values, is_shown):
    order = Order(1, "job", "rule", 1, Executable(), Resources())
    order.reason = f"parameter {name} changed from {values}"
    read = msgspec.json.decode(msgspec.json.encode(order), type=Order)
    assert read.reason == (order.reason if is_shown else f"parameter {name} changed")


def test_an_output_of_another_configuration_is_no_source(project):
    project.workflow('wf.job("x", output=wf.config["to"], shell="touch {output}")')
    for name in "ABA":
        project.run("--set", f"to={name}")
    assert "B is an output of x, from run 2" in project.jobyard("why", "B").stdout
