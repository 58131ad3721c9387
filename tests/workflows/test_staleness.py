"""What runs again, and what does not."""

import os
import time

import pytest

CHAIN = """
    wf.rule("head", input="source", output="middle", memory="10M", params={"n": 1},
            shell="echo head >> ran; head -{params.n} {input} > {output}  # on {cores} cores")
    wf.rule("copy", input="middle", output="end", shell="echo copy >> ran; cp {input} {output}")
"""


def ran(project, *arguments, **options):
    """The jobs that one run executes. Each notes its name in a file."""
    project.write("ran")
    project.run(*arguments, **options)
    return project.lines("ran")


def reasons(project, *arguments):
    return {job["id"]: job["reason"] for job in project.json("run", "-n", *arguments)["jobs"]}


def edit(project, old, new):
    text = project.read("workflow.py")
    assert old in text
    project.write("workflow.py", text.replace(old, new))


def kept(project):
    return sorted(path.read_text() for path in project.path.glob("*.kept-*"))


def set_age(path, seconds):
    os.utime(path, (time.time() - seconds,) * 2)


@pytest.fixture
def chain(project):
    project.write("source", "one\ntwo\n")
    project.workflow(CHAIN)
    return project


@pytest.fixture
def built(chain):
    assert ran(chain) == ["head", "copy"]
    return chain


class TestChanges:
    def test_a_touch_a_comment_or_more_memory_reruns_nothing(self, built):
        set_age(built / "source", -60)
        edit(built, "# on {cores} cores", "# the top")
        edit(built, 'memory="10M"', 'memory="20M", retries=3')
        assert ran(built) == []

    def test_an_output_older_than_its_input_is_kept(self, chain):
        edit(chain, "> {output} ", "> {output}; touch -t 200001010000 {output} ")
        assert ran(chain) == ["head", "copy"]
        assert ran(chain) == []

    def test_an_edit_is_seen_though_size_and_time_are_as_before(self, built):
        before = (built / "source").stat()
        built.write("source", "uno\ntwo\n")
        os.utime(built / "source", ns=(before.st_atime_ns, before.st_mtime_ns))
        assert ran(built) == ["head", "copy"]
        assert built.read("end") == "uno\n"

    def test_an_identical_output_stops_the_rebuild(self, built):
        built.write("source", "one\nthree\n")
        assert reasons(built) == {
            "head": "input source changed",
            "copy": "it reruns if head has a new result",
        }
        assert ran(built) == ["head"]
        assert reasons(built) == {}

    @pytest.mark.parametrize(
        "old, new, reason",
        [
            ('"n": 1', '"n": 2', "parameter n changed from 1 to 2"),
            ("head -", "tail -", "its code changed"),
            ('input="source"', 'input=["source", "ran"]', "input ran was added"),
        ],
    )
    def test_reasons(self, built, old, new, reason):
        edit(built, old, new)
        assert reasons(built)["head"] == reason

    def test_a_deleted_output_is_made_again(self, built):
        (built / "middle").unlink()
        assert reasons(built)["head"] == "output middle is missing"
        assert ran(built) == ["head"]

    def test_force(self, built):
        assert ran(built, "--force", "head") == ["head"]
        assert ran(built, "--force", "*") == ["head", "copy"]
        assert "Did you mean 'head'?" in built.run("--force", "haed", expect=2).stderr

    def test_touch_accepts_what_is_there(self, built):
        built.write("source", "changed\n")
        assert ran(built, "--touch") == ran(built) == []
        (built / "end").unlink()
        assert "Still to run: copy (output end is missing)" in built.run("--touch").stderr


class TestRenamedRules:
    def test_rerun_nothing(self, built):
        edit(built, '"head"', '"top"')
        assert ran(built) == []
        assert built.states() == {"top": "done", "copy": "done"}

    def test_hide_no_change_and_still_own_their_outputs(self, built):
        edit(built, '"copy"', '"last"')
        edit(built, '"n": 1', '"n": 2')
        assert ran(built) == ["head", "copy"]
        assert (built.read("end"), kept(built)) == ("one\ntwo\n", [])

    def test_an_old_name_does_not_vouch_for_a_newer_output(self, built):
        edit(built, '"head"', '"top"')
        edit(built, '"n": 1', '"n": 2')
        built.run()
        built.workflow(CHAIN)
        assert ran(built) == ["head", "copy"]
        assert built.read("end") == "one\n"


class TestFilesThatJobyardDidNotMake:
    def test_outputs_that_are_kept_are_adopted_and_never_deleted(self, chain):
        set_age(chain / "source", 60)
        chain.write("middle", "mine\n")
        assert "Adopted 1 output" in chain.run("--keep").stderr
        assert chain.read("end") == "mine\n"
        chain.write("source", "new\n")
        assert ran(chain) == ["head", "copy"]
        assert (chain.read("end"), kept(chain)) == ("new\n", ["mine\n"])

    def test_an_older_output_is_put_aside(self, chain):
        chain.write("middle", "mine\n")
        set_age(chain / "middle", 60)
        assert "middle is older than input source" in reasons(chain)["head"]
        assert ran(chain) == ["head", "copy"]
        assert kept(chain) == ["mine\n"]

    def test_an_edited_output_is_used_and_never_deleted(self, built):
        built.write("middle", "edited\n")
        assert "Keeping 1 output" in built.run().stderr
        assert built.read("end") == "edited\n"
        assert ran(built, "--force", "head") == ["head", "copy"]
        assert (built.read("end"), kept(built)) == ("one\n", ["edited\n"])

    def test_an_adopted_temporary_file_stays(self, chain):
        edit(chain, 'output="middle"', 'output=temp("middle")')
        set_age(chain / "source", 60)
        chain.write("middle", "mine\n")
        assert ran(chain, "--keep") == ["copy"]
        assert chain.read("middle") == "mine\n"


class TestTemporaryFiles:
    @pytest.fixture(autouse=True)
    def workflow(self, project):
        for name in "source", "left.in", "right.in":
            project.write(name, name + "\n")
        project.write("noise")
        project.workflow("""
            wf.rule("first", input="source", output=temp("1.tmp"),
                    shell="echo first >> ran; cat {input} noise > {output}")
            wf.rule("second", input="1.tmp", output=temp("2.tmp"),
                    shell="echo second >> ran; cp {input} {output}")
            wf.rule("trim", input="{side}.in", output="{side}.trim",
                    shell="head -1 {input} > {output}")
            wf.rule("join", input=["2.tmp", "{side}.trim"], output="{side}.out",
                    shell="echo {wildcards.side} >> ran; test ! -e broken; cat {input} > {output}")
            wf.target("left.out", "right.out")
        """)

    def left_over(self, project):
        return sorted(path.name for path in project.path.glob("*.tmp"))

    def test_go_after_their_last_reader_and_are_not_missed(self, project):
        assert sorted(ran(project, "-j", 1)) == ["first", "left", "right", "second"]
        assert self.left_over(project) == ran(project) == []

    def test_stay_for_a_reader_that_failed(self, project):
        project.write("broken")
        project.run("-k", expect=1)
        assert self.left_over(project) == ["2.tmp"]
        (project / "broken").unlink()
        assert sorted(ran(project)) == ["left", "right"]
        assert self.left_over(project) == []

    def test_stay_when_asked_for(self, project):
        project.run("2.tmp")
        assert self.left_over(project) == ["2.tmp"]

    def test_come_back_for_one_reader_alone(self, project):
        project.run()
        (project / "left.out").unlink()
        assert ran(project) == ["first", "second", "left"]
        assert self.left_over(project) == []

    def test_come_back_only_if_a_doubtful_reader_does_rerun(self, project):
        project.run()
        project.write("left.in", "left.in\nmore\n")
        plan = project.json("run", "-n")
        assert {job["id"]: job["certain"] for job in plan["jobs"]} == {
            "first": False,
            "second": False,
            "trim[side=left]": True,
            "join[side=left]": False,
        }
        assert plan["jobs"][0]["reason"] == "it reruns if second does, to make the temporary 1.tmp"
        assert ran(project) == []
        project.write("left.in", "new\n")
        assert ran(project) == ["first", "second", "left"]
        assert self.left_over(project) == []

    @pytest.mark.parametrize("changed", ["left.in", "left.out"])
    def test_that_come_back_different_rerun_every_reader_once(self, project, changed):
        project.run()
        project.write("noise", "noise\n")
        (project / changed).unlink()
        project.write("left.in", "new\n" if changed == "left.in" else "left.in\n")
        assert sorted(ran(project)) == ["first", "left", "right", "second"]
        assert project.read("right.out") == "source\nnoise\nright.in\n"
        assert self.left_over(project) == ran(project) == []

    def test_are_not_needed_to_adopt_what_was_made_of_them(self, project):
        for name in "left.trim", "right.trim", "left.out", "right.out":
            project.write(name)
        assert ran(project, "--keep") == ran(project) == []
        project.write("source", "new\n")
        assert sorted(ran(project)) == ["first", "left", "right", "second"]


class TestFolders:
    @pytest.fixture(autouse=True)
    def workflow(self, project):
        project.write("names/list", "a b")
        project.workflow("""
            wf.rule("split", input="names", output=directory("parts"), shell='''
                echo split >> ran; mkdir {output}
                for name in $(cat {input}/*); do echo $name > {output}/$name; done''')
            wf.rule("pick", input="parts/a", output="a", shell="echo pick >> ran; cp {input} a")
        """)

    def test_are_replaced_whole_and_read_by_the_file(self, project):
        assert ran(project) == ["split", "pick"]
        project.write("names/list", "a c")
        assert ran(project) == ["split"]
        assert sorted(os.listdir(project / "parts")) == ["a", "c"]
        assert project.json("why", "parts/c")["jobs"][0]["id"] == "split"

    def test_keep_what_a_person_put_in_them(self, project):
        project.run()
        project.write("parts/notes", "mine")
        project.run("--force", "split")
        assert [path.read_text() for path in project.path.glob("parts.kept-*/notes")] == ["mine"]

    def test_may_be_temporary(self, project):
        edit(project, 'directory("parts")', 'temp(directory("parts"))')
        project.run()
        assert not (project / "parts").exists()
        assert ran(project) == []
        assert ran(project, "parts/b") == ["split"]
        assert project.read("parts/b") == "b\n"


def test_a_protected_output_is_replaced_only_once_it_is_writable(chain):
    edit(chain, 'output="middle"', 'output=protected("middle")')
    chain.run()
    chain.write("source", "new\n")
    assert "its output middle is protected" in chain.run(expect=2).stderr
    assert chain.read("middle") == "one\n"
    (chain / "middle").chmod(0o644)
    assert ran(chain) == ["head", "copy"]
