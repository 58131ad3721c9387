"""A result's record describes the code, values and inputs that really made it."""

import os

import pytest
from support.project import until

WAIT = "echo {attempt} >> ran; until [ -e go{attempt} ]; do sleep 0.02; done"
READER = f"""
wf.job("copy", input="in", output="out",
       shell="{WAIT}; cat in > out; touch read; until [ -e end ]; do sleep 0.02; done")
"""


def started(project, times=1):
    until(lambda: len(project.lines("ran")) >= times)


def go(project, *names):
    for name in names or ("go1", "go2", "go3", "end"):
        project.write(name)


def assert_idle(project, *arguments):
    assert "Nothing to do" in project.run(*arguments).text


@pytest.mark.parametrize("undone", [False, True])
@pytest.mark.parametrize("is_made", [False, True])
def test_a_job_whose_input_changes_under_it_runs_again(project, undone, is_made):
    project.workflow(READER + 'wf.job("make", output="in", shell="echo A > in")\n' * is_made)
    if not is_made:
        project.write("in", "A\n")
    run = project.start("out")
    started(project)
    project.write("in", "B\n")
    go(project, "go1")
    until((project / "read").exists)
    if undone:
        project.write("in", "A\n")
    go(project)
    assert "copy must run again: in changed while it was queued or ran" in run.finish()
    assert project.read("out") == project.read("in") and project.lines("ran") == ["1", "2"]
    assert_idle(project, "out")


@pytest.mark.parametrize("edited", [False, True])
def test_what_changed_while_no_controller_ran_counts_only_if_the_job_could_see_it(project, edited):
    project.workflow(READER)
    project.write("in", "A\n")
    run = project.start()
    started(project)
    run.kill()
    if edited:
        project.write("in", "B\n")
    go(project)
    until(lambda: not project.processes())
    project.write("in", "A\n")
    project.run()
    assert project.read("out") == "A\n" and len(project.lines("ran")) == 1 + edited


@pytest.mark.parametrize("command", ["ln in out", "chmod +x in; cp in out", "mv in out"])
def test_linking_or_moving_an_input_is_no_change(project, command):
    project.workflow(f'wf.job("j", input="in", output="out", shell="echo >> ran; {command}")')
    project.write("in", "A\n")
    project.run()
    assert len(project.lines("ran")) == 1


def test_a_job_may_write_its_output_into_its_input_folder(project):
    project.workflow('wf.job("j", input="d", output="d/out", shell="echo >> ran; echo > d/out")')
    project.write("d/in", "A\n")
    project.run()
    assert len(project.lines("ran")) == 1


def test_importing_from_an_input_folder_does_not_change_it(project):
    project.env.pop("PYTHONDONTWRITEBYTECODE", None)
    project.write("d/main.py", "import helper")
    project.write("d/helper.py")
    project.workflow('wf.job("j", input="d", shell="echo >> ran; python3 d/main.py")')
    project.run()
    assert (project / "d/__pycache__").exists()
    assert_idle(project)


def test_a_job_that_rewrites_its_input_the_same_way_settles(project):
    project.workflow(
        'wf.job("j", input="in", output="out", shell="echo >> ran; sort -o in in; cp in out")'
    )
    project.write("in", "b\na\n")
    project.run()
    assert_idle(project)
    assert len(project.lines("ran")) == 2


def test_a_job_that_keeps_changing_its_input_is_held_until_the_user_keeps_its_result(project):
    project.workflow('wf.job("j", input="in", output="out", shell="echo x >> in; cp in out")')
    project.write("in")
    assert "in changed under it again" in project.run(expect=1).text
    project.run(expect=1)
    project.run("--touch")
    assert_idle(project)
    assert project.lines("out") == ["x", "x"]


FLAG = """
wf.job("load", input="source", output={}, shell="cp source database; touch loaded")
for name in "a", "b":
    wf.job(name, input="loaded", output=name, shell=f"echo {{name}} >> ran; cp database {{name}}")
"""


@pytest.mark.parametrize("flag", ['"loaded"', 'temp("loaded")'])
def test_an_empty_output_stands_for_its_makers_result(project, flag):
    project.workflow(FLAG.format(flag))
    project.write("source", "old")
    project.run("a", "b")
    project.write("source", "new")
    project.run("a", "b")
    assert project.read("a") == project.read("b") == "new"
    project.run("a", "b", "--force", "load")
    assert len(project.lines("ran")) == 6
    if "temp" not in flag:
        os.utime(project / "loaded")
    (project / "a").unlink()  # a temporary flag is made again, for the same result
    project.run("a", "b")
    assert_idle(project, "a", "b")
    assert project.lines("ran")[6:] == ["a"]


def test_a_run_and_its_dry_run_say_that_a_checkpoint_is_dropped(project):
    job = 'wf.job("j", output="out", shell=": %s; ls {checkpoint} >> seen; : > {checkpoint}/s; false")'  # noqa: E501
    project.workflow(job % "one")
    project.run(expect=1)
    assert "checkpoint of" not in project.run("-n").text + project.run(expect=1).text
    project.workflow(job % "two")
    notice = "The checkpoint of j will not be used because its code changed."
    assert notice in project.run("-n").text
    project.workflow(job % "one")
    assert "checkpoint of" not in project.run("-n").text
    project.workflow(job % "two")
    assert notice in project.run(expect=1).text
    assert project.lines("seen") == ["s"]


def test_a_queued_function_runs_the_modules_that_it_was_planned_with(project):
    project.write("own.py", "def word(): return 'planned'")
    project.workflow(f"""
        from own import word
        wf.job("first", output="first", shell="{WAIT}; touch first")
        @wf.job("use", input="first", output="out")
        def use(job):
            print(word(), file=open("words", "a"))
            job.output[0].write_text(word())
    """)
    run = project.start("out")
    started(project)
    project.write("own.py", "def word(): return 'work in progress'")
    go(project)
    run.finish()
    project.write("own.py", "def word(): return 'planned'")
    assert_idle(project, "out")
    assert project.lines("words") == ["planned"]


def stale(project, *arguments):
    return {job["id"]: job["reason"] for job in project.json("run", "-n", *arguments)["jobs"]}


def test_the_order_of_a_dict_counts_where_a_job_sees_it(project):
    project.workflow("""
        samples, steps = read_samples("s.csv"), wf.config["steps"]
        @wf.job("header")
        def header(job): print(*samples)
        @wf.job("steps", params={"steps": steps})
        def each(job): print(*job.params.steps)
        wf.job("one", params={"steps": steps}, shell="echo {params.steps.log}")
    """)
    project.write("s.csv", "sample\nx\ny\n")
    project.run('--set=steps={"scale": 2, "log": 10}')
    assert not stale(project, '--set=steps={"scale": 2, "log": 10}')
    project.write("s.csv", "sample\ny\nx\n")
    assert stale(project, '--set=steps={"log": 10, "scale": 2}') == {
        "header": "the order of 'samples' of the function changed",
        "steps": "the order of steps changed",
    }


def test_the_order_that_a_set_happens_to_have_reruns_nothing(project):
    project.workflow("""
        sizes = {name: 1 for name in set("abcdefgh")}
        @wf.job("j")
        def j(job): print(sizes)
    """)
    project.env["PYTHONHASHSEED"] = "1"
    project.command = [*project.command]
    project.run()
    project.env["PYTHONHASHSEED"] = "2"
    assert_idle(project)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("w.py", 'wf.job("j", shell="OTHER=1; echo $RATE $OTHER $TMUX")'),
        ("w.py", 'wf.job("j", params={"p": "$RATE"}, shell="echo {params.p:raw}")'),
        ("w.py", 'import os\ndef f(): os.getenv("RATE")\n@wf.job("j")\ndef j(job): f()'),
        ("list.txt", "echo ${RATE:-1} $TMUX\n"),
        ("j.sub", "executable = j.sh\ngetenv = true\nqueue\n"),
    ],
)
def test_an_inherited_variable_counts_if_the_job_names_it(project, name, text):
    project.write("j.sh", "#!/bin/sh\necho $RATE $TMUX\n")
    (project / "j.sh").chmod(0o755)
    project.workflow(text, name) if name.endswith(".py") else project.write(name, text)
    project.env |= {"RATE": "secret-1", "OTHER": "1", "TMUX": "1"}
    project.run(name)
    project.env |= {"OTHER": "2", "TMUX": "2"}
    assert not stale(project, name)
    project.env["RATE"] = "secret-2"
    assert list(stale(project, name).values()) == ["variable RATE changed"]
    stored = (path.read_bytes() for path in (project / ".jobyard").glob("*") if path.is_file())
    assert not any(b"secret-1" in content for content in stored)


def test_a_job_runs_once_behind_a_link_into_a_folder_that_was_just_remade_the_same(project):
    # The time stands for a node whose clock is ahead, so that the reader's delay does not matter.
    project.workflow("""
        wf.job("make", output=directory("tree"),
               shell="mkdir tree; echo same > tree/a; touch -d '+1 minute' tree/a")
        wf.job("link", input="tree/a", output="link", shell="ln -s tree/a link")
        wf.job("copy", input="link", output="out", shell="echo ran >> ran; cat link > out")
    """)
    project.run()
    (project / "out").unlink()
    project.run("--force", "make")
    assert project.lines("ran") == ["ran"] * 2 and project.read("out") == "same\n"
