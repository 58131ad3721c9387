"""Job buffers and persistent ones, through the command line."""

import os
import signal
import stat

import pytest
from support.pools import COPY, Pool, gate, gate_for
from support.project import until


def wait_of(project, job):
    return project.json("why", job)["jobs"][0]["wait"]


@pytest.mark.parametrize("node_local", [False, True])
def test_files_go_through_the_buffer_which_is_no_part_of_the_fingerprint(project, node_local):
    pool = Pool(project, node_local=node_local)
    project.write("in put/é.txt", "words\n")
    project.write("extra/é.cfg", "config\n")
    body = """
        wf.rule("tell", input="in put/{name}.txt", output="out/{name}.txt", %s
                shell="cat {input} > {output}; echo {input} {output} {scratch} >> seen")
        wf.target("out/é.txt")
    """
    project.workflow(
        body % 'scratch="1025K", stage_in={"extra/{name}.cfg": "{scratch}/etc/"},'
        + """
        import os
        wf.job("pairs", scratch="1M/node", stage_in={"extra": "e"},
               stage_out={"r": "results", "r/é.cfg": f"local://{os.getcwd()}/by-url/"},
               shell="stat -c %a {scratch}/.. > mode; cp -r $DW_JOB_STRIPED/e {scratch}/r")
        wf.job("fails", scratch="1M", save="*.log", output="never", success_codes=[3],
               shell="cd {scratch}; touch a.log b.tmp never; exit 4")
        wf.job("excused", scratch="1M", output="ex", success_codes=[3],
               shell="touch {output}; exit 3")
        wf.job("forgets", scratch="1M", output="forgotten", shell="true")

        @wf.job("whole", input="out/é.txt", output=directory("d"), scratch=lambda j: j.input_size)
        def whole(job):
            job.output[0].mkdir()
            (job.output[0] / "copy").write_text(job.input[0].read_text() + str(job.scratch))
        """
    )
    assert "forgotten was not made" in project.run("-k", "--output-wait", 0, expect=1).text
    assert {job for job, state in project.states().items() if state != "done"} == {
        "fails",
        "forgets",
    }
    assert project.read("seen").count(f"{pool.path}/job-") == 3
    assert project.read("d/copy").startswith(f"words\n{pool.path}/job-")
    assert project.read("results/é.cfg") == "config\n" and project.read("mode") == "700\n"
    assert [path.name for path in project.path.glob(".jobyard/aside/*/*")] == ["a.log"]
    assert project.read("by-url/é.cfg") == "config\n"
    assert not (project / "never").exists() and until(pool.is_empty)
    project.workflow(body % "")
    assert "Nothing to do" in project.run().text


def test_why_gives_each_answer_and_an_urgent_job_revokes_only_what_it_must(project):
    pool = Pool(project, transfers=1, commands={"create": 'echo "$JOBYARD_JOB" >> made'})
    project.workflow(f"""
        wf.job("busy", shell="{gate("busy")}", priority=9)
        wf.job("parent", shell="{gate("parent")}", priority=9)
        wf.job("wide", shell="{gate("wide")}", cores=2, priority=8)
        for name, priority in ("soon", 3), ("later", 2), ("last", 1):
            wf.job(name, scratch="2.5M", cores=2, priority=priority, shell=f"echo {{name}} >> ran")
        wf.job("large", scratch="9M", cores=2, priority=0, shell="echo large >> ran")
        wf.job("urgent", scratch="6M", cores=2, priority=5, after="parent",
               shell="echo urgent >> ran")
        wf.job("huge", scratch=lambda job: "11M" if job.input_size else "1M", priority=9,
               input="workflow.py", shell="true")
    """)
    project.workflow('wf.job("vast", scratch="12M", shell="true")', "vast.py")
    assert "vast can never start: it exceeds a limit" in project.run("vast.py", expect=2).text
    assert "exceeds a limit: it needs 11M" in wait_of(project, "huge")
    run = project.start("-j", 2)
    staged = dict.fromkeys(("soon", "later", "last"), "staged_in")
    until(lambda: pool.states() == {**staged, "large": "pending"})
    assert wait_of(project, "soon").startswith("can start: its buffer is staged in; it waits")
    assert wait_of(project, "large") == "not enough space now: it needs 9M, and fast has 1M free"
    (figures,) = project.json("buffer", "list")["pools"]
    assert [figures[key] >> 20 for key in ("total", "used", "unusable")] == [10, 9, 0]
    project.write("go-parent")
    until(lambda: pool.states() == {"soon": "staged_in", "urgent": "staged_in", "later": "pending"})
    project.write("go")
    assert "HELD huge: it exceeds a limit" in run.finish(1)
    assert project.lines("ran") == ["urgent", "soon", "later", "last", "large"]
    made = project.lines("made")
    assert [made.count(job) for job in ("soon", "later", "last")] == [1, 2, 2] and pool.is_empty()


def test_staging_holds_no_cores_stays_near_and_is_undone_by_ctrl_c(project):
    commands = {"start_stage_out": f"{gate_for('first')}; {COPY}", "stop_stage_out": "touch stop"}
    pool = Pool(project, ahead=2, transfers=1, commands=commands)
    project.workflow(f"""
        wf.job("first", output="a", scratch="1M", priority=2,
               shell="echo ran >> ran; echo a > {{output}}")
        wf.job("child", input="a", output="b", shell="cp a b", priority=0)
        wf.job("second", shell="{gate("second")}", scratch="1M", priority=1)
        for n in range(4):
            wf.job(f"next{{n}}", scratch="1M", shell="true")
    """)
    run = project.start("-j", 1)
    expected = {"first": "staging_out", "second": "running"}
    until(lambda: pool.states() == expected | dict.fromkeys(("next0", "next1"), "staged_in"))
    until(lambda: (project / "at-first").exists() and (project / "at-second").exists())
    assert "staging out" in wait_of(project, "first") and not (project / "a").exists()
    run.signal(signal.SIGINT)
    run.finish(130)
    assert pool.states() == {"first": "stage_out_failed"} and (project / "stop").exists()
    project.write("go")
    project.run()
    assert project.lines("ran") == ["ran"] and project.read("b") == "a\n" and pool.is_empty()


def test_buffers_and_a_disk_budget_do_not_wait_for_each_other(project):
    pool = Pool(project, capacity="1M", ahead=1)
    project.workflow("""
        wf.rule("make", output=temp("t/{n}"), scratch="1M", shell="head -c 1M /dev/zero > {output}")
        wf.rule("use", input="t/{n}", output="u/{n}", scratch="1M", shell="touch {output}")
        wf.target(expand("u/{n}", n=range(5)))
    """)
    project.run("--disk", "2.5M")
    assert len(os.listdir(project / "u")) == 5 and pool.is_empty()


def test_a_run_ends_when_only_a_held_jobs_results_keep_the_rest_waiting(project):
    pool = Pool(project, capacity="1M", commands={"start_stage_out": f"test -e mended; {COPY}"})
    project.workflow("""
        wf.rule("make", output="{n}.txt", scratch="1M", shell="echo >> ran; touch {output}")
        wf.target("1.txt", "2.txt")
    """)
    assert "make[n=2] waits: not enough space now" in project.run(expect=1).text
    assert project.states() == {"make[n=1]": "held", "make[n=2]": "waiting"}
    project.write("mended")
    project.jobyard("release", "make")
    project.run()
    assert len(project.lines("ran")) == 2 and pool.is_empty()


def test_each_step_has_a_timeout_and_shows_its_commands_words(project):
    def only(job, action):
        return f'if [ "$JOBYARD_JOB" = {job} ] && [ ! -e mended ]; then {action}; fi'

    commands = {
        "validate": only("checked", "sleep 60"),
        "create": f"{only('made', 'sleep 60')}; {only('refused', 'echo no quota >&2; exit 3')}",
        "start_stage_in": f"{only('in', 'sleep 60')}; {COPY}",
        "stop_stage_in": 'echo "$JOBYARD_JOB" >> stopped',
        "start_stage_out": f"{only('out', 'sleep 60')}; {COPY}",
        "destroy": only("down", "echo device busy; exit 1"),
        "state": """echo '{"unusable": "1M"}'""",
        "status": "echo all well in $JOBYARD_POOL",
    }
    timeouts = {f"{step}_timeout": 3 for step in ("validate", "stage_in", "stage_out", "other")}
    pool = Pool(project, commands=commands, transfers=9, **timeouts)
    project.write("small", "x")
    project.write("large", "x" * (2 << 20))
    project.workflow("""
        for name in "checked", "made", "refused", "in", "out", "down", "tight":
            wf.job(name, input="large" if name == "tight" else "small", output=f"{name}.txt",
                   scratch="1M", shell=f"echo {name} >> ran; cp {{input}} {{output}}")
    """)
    assert "down: teardown failed: destroy exited with 1: device busy" in project.run(expect=1).text
    reasons = {
        name: job["reason"] for name, job in project.jobs().items() if job["state"] == "held"
    }
    assert reasons == {
        "checked": "stage in failed: it timed out after 3s, its validate_timeout",
        "made": "stage in failed: it timed out after 3s, its other_timeout",
        "refused": "stage in failed: create exited with 3: no quota",
        "in": "stage in failed: it timed out after 3s, its stage_in_timeout",
        "out": "stage out failed: it timed out after 3s, its stage_out_timeout",
        "tight": "stage in failed: its inputs take 2M, and the buffer has 1M",
    }
    assert pool.states() == {"out": "stage_out_failed", "down": "teardown_failed"}
    status = project.json("buffer", "status")
    assert status["status"] == {"fast": "all well in fast\n"}
    assert status["pools"][0]["unusable"] == 2 << 20 and project.lines("stopped") == ["in"]
    project.write("mended")
    swept = project.json("buffer", "gc")
    assert len(swept["freed"]) == 1 and "only copy" in swept["kept"][0]["reason"]
    assert "--hurry" in project.jobyard("buffer", "destroy", "out", expect=2).text
    project.write("small", "changed")  # so the result in the buffer is stale
    project.jobyard("release", "out")
    project.run("out.txt")
    assert project.read("out.txt") == "changed" and pool.is_empty()
    until(lambda: not project.processes())


def test_a_persistent_buffer_is_staged_once_and_never_destroyed_under_a_user(project):
    pool = Pool(project, account="lab")
    project.write("genome/chr1", "ACGT")
    project.jobyard("buffer", "create", "ref", "--size", "1.5M", "--from", "genome", "--shared")
    shown = project.json("buffer", "show", "ref")
    assert shown["size"] == 2 << 20 and os.listdir(shown["path"]) == ["chr1"]
    assert stat.S_IMODE(os.stat(os.path.dirname(shown["path"])).st_mode) == 0o755
    project.workflow(f"""
        wf.job("use", buffers="ref", output="a", priority=1,
               shell="{gate("use")}; cp {{buffer.ref}}/chr1 {{output}}")
        wf.job("drop", destroy_buffers="ref", shell="test -e a")
        wf.job("index", create_buffers={{"my-index": "9M"}},
               stage_in={{"genome": "{{buffer.my-index}}"}},
               shell="test -e $DW_PERSISTENT_STRIPED_my_index/chr1")

        @wf.job("read", buffers="my-index", output="b")
        def read(job):
            job.output[0].write_text((job.buffers["my-index"] / "chr1").read_text())
    """)
    run = project.start()
    until((project / "at-use").exists)
    assert "ref is in use by use" in project.jobyard("buffer", "destroy", "ref", expect=2).text
    assert "because of ref" in wait_of(project, "index")
    project.write("go")
    run.finish()
    assert project.read("a") == project.read("b") == "ACGT"
    assert pool.states() == {"my-index": "staged_in"}
    for arguments, words in {
        ("my-index", "--size", "1M"): "already has",
        ("more", "--size", "2M"): "not enough space now",
        ("more", "--size", "1M", "--from", "absent"): "No such file",
    }.items():
        assert words in project.jobyard("buffer", "create", *arguments, expect=2).text
    project.jobyard("buffer", "destroy", "my-index")
    (row,) = project.json("buffer", "usage", "--by", "account")["usage"]
    assert row["account"] == "lab" and row["byte_hours"] > 0 and pool.is_empty()


def test_hurry_destroys_under_a_user_and_gc_frees_only_what_is_safe(project, tmp_path):
    pool = Pool(project, transfers=1)
    project.write("precious/file", "mine")
    project.jobyard("buffer", "create", "ref", "--size", "1M")
    project.workflow(f"""
        wf.job("runs", scratch="1M", buffers="ref", output="a", priority=1,
               shell="echo a > {{output}}; {gate("runs")}")
        wf.job("staged", scratch="1M", shell="true")
    """)
    run = project.start("-j", 1)
    until(lambda: (project / "at-runs").exists() and pool.states().get("staged") == "staged_in")
    assert project.json("buffer", "gc")["freed"] == []
    project.jobyard("buffer", "destroy", "ref", "--hurry")
    run.kill()
    staged = project.json("buffer", "show", "staged")["path"]
    os.symlink(project / "precious", f"{staged}/link")
    (pool.path / "job-0123456789abcdef").symlink_to(project / "precious")
    (pool.path / "theirs").mkdir()
    for version in (pool.path / ".jobyard-ledger").iterdir():
        version.unlink()
    assert "Would free 1 buffer (1M)" in project.jobyard("buffer", "gc", "-n").text
    swept = project.json("buffer", "gc")
    assert [len(swept[key]) for key in ("freed", "kept", "foreign")] == [1, 1, 2]
    assert pool.states() == {"runs": "running"} and project.read("precious/file") == "mine"
    project.write("go")
    project.run()
    assert project.read("a") == "a\n" and not pool.states()


@pytest.mark.parametrize(
    ("rule", "settings", "words"),
    [
        ('scratch="3XB"', {}, "workflow.py:2: scratch: '3XB' is not a size"),
        ('scratch="1M", pool="fats"', {}, "workflow.py:2: there is no pool 'fats'"),
        ('scratch="1M", stage_out={"../x": "x"}', {}, "'../x' is not inside a buffer"),
        ('buffers="ref"', {"node_local": True}, "needs a shared pool"),
        ('scratch="1M"', {"capacity": "0"}, "jobyard.toml:3: capacity cannot be 0"),
        ('scratch="1M"', {"commands": {"creat": "x"}}, "jobyard.toml:6: unknown setting 'creat'"),
    ],
)
def test_mistakes_are_refused_before_anything_starts(project, rule, settings, words):
    Pool(project, **settings)
    project.workflow(f'wf.job("a", shell="touch ran", {rule})')
    assert words in project.run(expect=2).stderr and not (project / "ran").exists()


def test_an_absolute_input_and_a_relative_output_stay_apart(project, tmp_path):
    Pool(project)
    (source := tmp_path / "words").write_text("b\na\n")
    project.workflow(f"""
        wf.job("sort", input="{source}", output="{str(source)[1:]}", scratch="1M",
               shell="sort {{input}} > {{output}}")
    """)
    project.run()
    assert project.read(str(source)[1:]) == "a\nb\n"


def test_a_corrected_stage_out_is_used_when_the_copy_is_repeated(project):
    Pool(project)
    rule = 'wf.job("j", scratch="1M", stage_out={%r: "b"}, shell="echo >>ran; touch {scratch}/a")'
    project.workflow(rule % "misspelt")
    project.run(expect=1)
    project.workflow(rule % "a")
    project.jobyard("release", "j")
    project.run()
    assert (project / "b").exists() and len(project.lines("ran")) == 1
