"""A result belongs to its outputs, and a run that succeeds leaves its targets current."""

import pytest
from support.project import until

FOLDERS = """
    out = wf.config["out"]
    wf.rule(wf.config.get("name", "make"), output=temp(f"{out}/part"),
            shell=f"echo make >> ran; echo for {out}; echo {out} > {{output}}; test ! -e broken")
    wf.rule("copy", input=f"{out}/part", output=[f"{out}/result", f"{out}/index"],
            shell="echo copy >> ran; cp {input} {output[0]}; touch {output[1]}")
"""
BOTH = ["make", "copy"]


def ran(project, *settings, **options):
    project.write("ran")
    project.run(*(f"--set={setting}" for setting in settings), **options)
    return project.lines("ran")


class TestOtherConfigurations:
    @pytest.fixture(autouse=True)
    def workflow(self, project):
        project.workflow(FOLDERS)
        assert ran(project, "out=A") == BOTH

    def test_going_back_reruns_nothing(self, project):
        runs = [ran(project, f"out={out}") for out in "BCABAC"]
        assert runs == [BOTH, BOTH, [], [], [], []]
        assert not list(project.path.rglob("*.kept-*"))

    def test_going_back_hides_no_change_and_replaces_only_what_is_ours(self, project):
        ran(project, "out=B")
        project.workflow(FOLDERS.replace("cp ", "cp -p "))
        assert ran(project, "out=A") == BOTH
        assert ran(project, "out=B") == BOTH
        assert not list(project.path.rglob("*.kept-*"))

    def test_a_failure_in_one_costs_the_other_nothing(self, project):
        project.write("broken")
        assert ran(project, "out=B", expect=1) == ["make"]
        assert ran(project, "out=A") == []
        (project / "broken").unlink()
        assert ran(project, "out=B") == BOTH

    def test_files_that_are_there_already_are_asked_about(self, project):
        project.write("B/result")
        project.write("B/index")
        assert "B/result, B/index has no record" in project.run("--set=out=B", expect=2).stderr
        assert ran(project, "out=A") == []

    def test_the_receipts_restore_all_of_them(self, project):
        ran(project, "out=B")
        (project / ".jobyard/state.db").unlink()
        assert ran(project, "out=A") == ran(project, "out=B") == []

    def test_logs_are_those_of_the_outputs(self, project):
        ran(project, "out=B")
        ran(project, "out=A")
        assert project.jobyard("logs", "make").stdout == "for A\n"
        assert project.jobyard("logs", "B/part").stdout == "for B\n"

    def test_a_renamed_rule_keeps_its_result_history_and_logs(self, project):
        assert ran(project, "out=A", "name=build") == []
        for word in "build", "A/part":
            assert project.jobyard("logs", word).stdout == "for A\n"
            assert [one["job"] for one in project.history(word)] == ["make"]
        assert "it last ran at" in project.jobyard("why", "build").stdout
        assert ran(project, "out=B", "name=build") == BOTH
        assert ran(project, "out=A") == ran(project, "out=B") == []


def test_rules_that_swap_their_names_rerun_nothing(project):
    project.workflow("""
        for name, path in zip(wf.config["names"], "xy"):
            wf.rule(name, output=path, shell=f"echo {path} >> ran; echo {path} > {path}")
    """)
    ran(project, "names=ab")
    assert ran(project, "names=ba") == ran(project, "names=ab") == []


def test_a_renamed_prerequisite_reruns_nothing_until_it_has_a_new_result(project):
    project.workflow("""
        name, text = wf.config["name"], wf.config["text"]
        wf.job(name, output="first", shell=f"echo {text} > first")
        wf.job("then", after=[name], shell="echo then >> ran")
    """)
    assert ran(project, "name=a", "text=x") == ["then"]
    assert ran(project, "name=b", "text=x") == []
    assert ran(project, "name=b", "text=z") == ["then"]
    assert ran(project, "name=c", "text=w") == ["then"]


def test_a_file_that_two_configurations_write_is_made_again_for_each(project):
    project.workflow("""
        out = wf.config["out"]
        wf.rule("make", output=["latest", out],
                shell=f"echo make >> ran; echo {out} | tee {{output}}")
    """)
    assert [ran(project, f"out={out}") for out in "ABAA"] == [["make"]] * 3 + [[]]
    assert project.read("latest") == "A\n"


class TestChangesBehindARunsBack:
    def workflow(self, project, meanwhile):
        project.write("source", "old\n")
        project.workflow(f"""
            wf.rule("first", input="source", output="{{x}}.1", shell="echo 1 >> ran; cp source a.1")
            wf.job("second", input="a.1", output="a.2", shell="echo 2 >> ran; cp a.1 a.2")
            wf.job("last", after="second", shell={meanwhile!r})
            wf.target("a.2")
        """)

    def test_a_target_that_is_deleted_is_made_again(self, project):
        self.workflow(project, "rm a.2")
        assert "a.2 was deleted" in project.run().stderr
        assert project.lines("ran") == ["1", "2", "2"] and project.read("a.2") == "old\n"

    def test_a_source_that_changes_after_it_was_read_is_read_again(self, project):
        self.workflow(project, "echo new > source")
        project.run()
        assert project.read("a.2") == "new\n" and ran(project) == []

    def test_one_that_never_stops_changing_fails_the_run(self, project):
        self.workflow(project, "echo more >> source")
        assert "source was changed while it ran" in project.run(expect=1).stderr

    @pytest.mark.parametrize("meanwhile", ["touch source a.1 a.2", "rm a.1", "rm source"])
    def test_what_leaves_the_targets_true_reruns_nothing(self, project, meanwhile):
        self.workflow(project, meanwhile)
        assert ran(project) == ["1", "2"]

    def test_a_target_that_cannot_be_made_again_fails_the_run(self, project):
        self.workflow(project, "rm source a.1 a.2")
        assert "source" in project.run(expect=1).stderr

    @pytest.mark.parametrize("policy", ["", "on_exit={3: 'hold'},"])
    def test_so_is_one_that_was_deleted_while_no_controller_ran(self, project, policy):
        project.workflow(f"""
            wf.job("a", output="a", {policy}
                   shell="echo a >> ran; until [ -e go ]; do sleep 0.05; done; touch a")
        """)
        run = project.start()
        until(lambda: project.lines("ran"))
        run.kill()
        project.write("go")
        until(lambda: not project.workers())
        (project / "a").unlink()
        assert ran(project) == ["a"] and (project / "a").exists()
