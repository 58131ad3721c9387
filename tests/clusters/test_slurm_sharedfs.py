"""Runs on a real Slurm in which a machine has cached what another then changes."""

import os
from collections import Counter

import pytest
from support.pilot_runs import with_pilots
from support.pools import Pool
from support.project import until
from support.site_runs import PATIENCE, await_events, await_job, causes, gated, on, ran_once

pytestmark = pytest.mark.sharedfs

WORKER, SHELL_WORKER = on("slurm", poll=3), on("slurm", poll=3, python="none")
PILOTS = with_pilots("slurm", pilot_cores=2)
directly = pytest.mark.parametrize("site", [WORKER, SHELL_WORKER], ids=["worker", "sh"])
in_every_way = pytest.mark.parametrize(
    "site", [WORKER, SHELL_WORKER, PILOTS], ids=["worker", "sh", "pilots"]
)


def place(project, **nodes):
    """Give each rule its node."""
    table = '[sites.slurm.rules.{}]\nextra = ["--nodelist={}"]\n'
    project.write("jobyard.toml", "".join(table.format(*pair) for pair in nodes.items()))


@in_every_way
def test_outputs_in_new_folders_are_found(project, site):
    project.workflow("""
        wf.rule("one", output="out/{n}/deep/a", shell="echo {wildcards.n} > {output}")
        wf.job("all", input=expand("out/{n}/deep/a", n=range(6)), output="sum/all",
               shell="cat {input} > {output}")
    """)
    project.run(*site, seconds=PATIENCE)
    assert project.lines("sum/all") == list("012345")
    assert causes(project) == ["success"] * 7
    assert "Nothing to do" in project.run(*site).stdout


@directly
def test_no_job_reads_what_a_failed_attempt_left_on_its_node(project, site):
    project.write("out/other")
    project.workflow("""
        wf.rule("make", output="out/a",
                shell="echo half > {output}; [ $(hostname) = n2 ]; echo rest >> {output}")
        wf.rule("use", input="out/a", output="copies/b", shell="cat {input} > {output}")
    """)
    place(project, make="n1", use="n1")
    project.run(*site, expect=1, seconds=PATIENCE)
    place(project, make="n2", use="n1")
    project.run(*site, seconds=PATIENCE)
    assert project.lines("copies/b") == project.lines("out/a") == ["half", "rest"]


@directly
def test_a_retry_starts_clean_on_another_node_and_on_one_that_it_has_used(project, site):
    project.workflow("""
        wf.job("only", output="out/a", retries=2, backoff=0,
               shell="echo {attempt} >> {output}; [ {attempt} = 3 ]")
    """)
    project.run(*site, "-o", "partition=short", seconds=PATIENCE)
    assert project.lines("out/a") == ["3"]
    assert causes(project) == ["exit_code", "exit_code", "success"]
    assert {attempt["node"] for attempt in project.history()} == {"n1", "n2"}


def test_a_job_that_the_next_controller_adopts_is_done_for_the_one_after(project):
    project.write("out/other")
    command = f"{gated(project, 'only')}; echo whole > out/a"
    project.workflow(f"wf.job('only', output='out/a', shell={command!r})")
    first = project.start(*WORKER)
    await_events(project, "start only")
    first.kill()
    second = project.start(*WORKER)
    until(lambda: "adopted" in second.text.lower(), PATIENCE)
    project.write("only.go")
    second.finish(seconds=PATIENCE)
    assert "Nothing to do" in project.run(*WORKER, seconds=PATIENCE).stdout
    assert ran_once(project, "only")


def test_a_controller_on_another_node_takes_over_and_hands_back(project):
    project.workflow(f"""
        wf.job("first", output="out/a", shell={gated(project, "first") + "; echo 1 > out/a"!r})
        wf.job("second", input="out/a", output="more/b", shell="cp out/a more/b")
    """)
    place(project, first="n3")  # which then remembers the state folder as missing
    with project.on_node("n3"):
        project.run(*WORKER, "--dry-run")
    killed = project.start(*WORKER)
    await_events(project, "start first")
    killed.kill()
    project.write("first.go")
    with project.on_node("n3"):
        project.run(*WORKER, seconds=PATIENCE)
    assert project.read("more/b") == "1\n"
    assert "Nothing to do" in project.run(*WORKER, seconds=PATIENCE).stdout
    assert ran_once(project, "first") and causes(project) == ["success"] * 2


@in_every_way
def test_a_job_that_made_nothing_fails_before_a_cache_would_expire(project, site):
    project.workflow(f"wf.job('only', output='out/a', shell={gated(project, 'only')!r})")
    project.write("only.go")
    run = project.start(*site)
    await_events(project, "end only")
    run.finish(1, seconds=59)
    assert causes(project) == ["missing_output"]


@directly
def test_a_deleted_temporary_file_is_made_again_for_a_node_that_has_read_it(project, site):
    project.workflow("""
        wf.rule("make", input="source", output=temp("tmp/a"), shell="cat {input} > {output}")
        wf.rule("use", input="tmp/a", output="b", shell="cat {input} > {output}")
    """)
    place(project, make="n1", use="n2")
    for text in "first", "the second":
        project.write("source", text)
        project.run(*site, seconds=PATIENCE)
        assert project.read("b") == text and not (project / "tmp/a").exists()
    assert "Nothing to do" in project.run(*site).stdout


def test_a_deleted_file_that_is_still_open_is_no_part_of_a_folder(project):
    project.workflow("""
        wf.job("make", input="source", output=directory("tree"),
               shell="mkdir -p tree; cat source > tree/a")
        wf.job("use", input="tree", output="b", shell="cat tree/* > b")
    """)
    project.write("source", "first")
    project.run(*WORKER, seconds=PATIENCE)
    assert "Nothing to do" in project.run(*WORKER).stdout
    with open(project.path / "tree/notes", "w"):
        (project.path / "tree/notes").unlink()
        assert list((project / "tree").glob(".nfs*"))
        assert "Nothing to do" in project.run(*WORKER, seconds=PATIENCE).stdout
        project.write("source", "the second")
        project.run(*WORKER, seconds=PATIENCE)
    assert project.read("b") == "the second"
    assert "Nothing to do" in project.run(*WORKER, seconds=PATIENCE).stdout


def test_another_node_sees_a_new_run_and_steers_it(project):
    first = "wf.job('first', shell='true')\n"
    project.workflow(first)
    project.run()
    with project.on_node("n3"):
        assert project.states() == {"first": "done"}
    project.workflow(
        f"{first}wf.job('second', shell={'echo said; ' + gated(project, 'second')!r})\n"
        "wf.job('third', shell='true', after=['second'])"
    )
    run = project.start("--wait")
    await_events(project, "start second")
    until(lambda: project.states()["second"] == "running")
    with project.on_node("n3"):
        assert project.states() == {"first": "done", "second": "running", "third": "waiting"}
        assert project.jobyard("logs", "second").stdout == "said\n"
        assert "second" in project.jobyard("why", "third").stdout
        project.jobyard("hold", "third")
        assert project.states()["third"] == "held"
        project.write("second.go")
        until(lambda: project.states()["second"] == "done", PATIENCE)
        project.jobyard("release", "third")
    run.finish()
    with project.on_node("n3"):
        assert set(project.states().values()) == {"done"}


def test_two_nodes_keep_one_ledger_of_a_pool(project):
    pool = Pool(project, default=True)

    def buffer(node, *words, expect=0):
        with project.on_node(node):
            project.jobyard("buffer", *words, expect=expect)
            return [one["name"] for one in project.json("buffer", "list")["buffers"]]

    assert buffer("n1", "list") == []
    assert buffer("n2", "create", "a", "--size", "6M") == ["a"]
    assert buffer("n1", "create", "b", "--size", "6M", expect=2) == ["a"]
    assert buffer("n1", "destroy", "a") == []
    assert buffer("n2", "create", "b", "--size", "6M") == ["b"]
    assert buffer("n1", "destroy", "b") == [] and pool.is_empty()


def test_two_nodes_keep_one_record_of_the_nodes(project):
    def excluded(node, *words):
        with project.on_node(node):
            if words:
                project.jobyard("nodes", *words, "--on", "slurm")
            return sorted(one["node"] for one in project.json("nodes")["nodes"])

    assert excluded("n1") == []
    assert excluded("n2", "exclude", "n3") == ["n3"]
    assert excluded("n1", "exclude", "n2") == ["n2", "n3"]
    assert excluded("n2", "reset", "n2") == ["n3"] == excluded("n1")


@pytest.mark.exclusive
class TestWithCachesThatLastAnHour:
    """What would only be late with the default times never happens, so no test needs a clock."""

    @pytest.fixture(autouse=True)
    def long_caches(self, as_root):
        as_root("sharedfs", "caches", "3600")
        yield
        as_root("sharedfs", "caches")

    def test_the_testbed_caches_as_nfs_does(self, as_root):
        assert "ok    stat on B gives the old size" in as_root("sharedfs", "check")

    def test_a_pilot_that_starts_gets_work(self, project):
        project.workflow("wf.job('only', output='a', shell='echo whole > a')")
        project.run("--on", "slurm", "-o", "extra=--begin=now+3", seconds=PATIENCE)
        assert project.read("a") == "whole\n"

    @pytest.mark.parametrize("site", [WORKER, PILOTS], ids=["worker", "pilots"])
    def test_a_cancellation_from_another_node_ends_the_run(self, project, site):
        project.workflow(f"wf.job('only', shell={gated(project, 'only')!r})")
        run = project.start(*site)
        await_job(project, "only", state="running")
        with project.on_node("n3"):
            project.jobyard("cancel", "--all")
        run.finish(1)
        assert project.states() == {"only": "cancelled"}

    @directly
    def test_a_job_sees_the_size_of_an_input_that_was_rewritten(self, project, site):
        project.workflow("""
            wf.rule("make", input="source", output="out/a", shell="cat {input} {input} > {output}")
            wf.rule("use", input=["source", "out/a"], output="sizes",
                    shell="stat -c %s {input} > {output}")
        """)
        place(project, make="n1", use="n2")
        for size in 3, 500:
            project.write("source", "x" * size)
            project.run(*site, seconds=PATIENCE)
            assert project.lines("sizes") == [str(size), str(2 * size)]

    def test_a_local_job_sees_the_size_of_what_an_adopted_job_wrote(self, project):
        command = f"echo half > a; {gated(project, 'make')}; echo rest >> a"
        project.workflow(f"""
            wf.job("make", output="a", shell={command!r})
            wf.job("use", input="a", output="size", local=True, shell="stat -c %s a > size")
        """)
        first = project.start(*WORKER)
        await_events(project, "start make")
        first.kill()
        second = project.start(*WORKER)
        until(lambda: "adopted" in second.text.lower(), PATIENCE)
        assert "a" in os.listdir(project.path) and (project.path / "a").read_text() == "half\n"
        project.write("make.go")
        second.finish(seconds=PATIENCE)
        assert project.lines("size") == ["10"]

    def test_a_source_that_another_machine_edits_is_seen_to_change(self, project):
        project.workflow("wf.job('copy', input='in/a', output='b', shell='cat in/a > b')")
        project.write("in/a", "first")
        project.run()
        assert "Nothing to do" in project.run().stdout
        (project / "in/a").write_text("the second")
        project.run()
        assert project.read("b") == "the second"
        (project / "b").unlink()
        project.run()
        assert project.read("b") == "the second"


@pytest.mark.exclusive
def test_a_folder_is_listed_only_if_many_of_its_files_are_wanted(project, as_root):
    def calls_of_planning(wanted):
        def counts():
            kinds, *clients = map(str.split, as_root("sharedfs", "counts").splitlines())
            login = next(numbers for name, *numbers in clients if name == "login")
            return Counter(dict(zip(kinds[1:], map(int, login), strict=True)))

        project.workflow(f"""
            wf.rule("make", output="out/{{n}}", shell="false")
            wf.target(expand("out/{{n}}", n=range({wanted})))
        """)
        as_root("sharedfs", "drop")
        before = counts()
        assert "Nothing to do" in project.run("-n").stdout
        return counts() - before

    for n in range(3000):
        project.write(f"out/{n}")
    project.workflow("""
        wf.rule("make", output="out/{n}", shell="false")
        wf.target(expand("out/{n}", n=range(3000)))
    """)
    project.run("--touch")
    assert calls_of_planning(3000)["all"] < 300
    assert calls_of_planning(10)["readdir"] < 30  # which one listing of `out` would take


@in_every_way
def test_a_large_output_of_a_late_writer_is_whole_and_keeps_its_time(project, site):
    project.workflow("""
        wf.job("make", output="out/a",
               shell="head -c 9M /dev/zero > >(setsid sh -c 'sleep 2; cat' > {output})")
        wf.job("size", input="out/a", output="out/size", shell="wc -c < {input} > {output}")
    """)
    project.run(*site, seconds=PATIENCE)
    assert project.lines("out/size") == [str(9 << 20)]
    before = (project / "out/a").stat().st_mtime_ns
    project.run(*site, "--force", "make", seconds=PATIENCE)
    assert causes(project) == ["success"] * 3
    assert (project / "out/a").stat().st_mtime_ns == before
    assert "Nothing to do" in project.run(*site).stdout


@in_every_way
def test_a_job_sees_the_latest_of_the_files_that_it_only_names(project, site):
    project.workflow("""
        wf.rule("make", input="in/n", output="out/a", shell="cp {input} {output}")
        wf.rule("use", output="copies/b", shell="cat out/a >{output}; sh code/say.sh >>{output}")
        wf.target("out/a", "copies/b")
    """)
    place(project, make="n1", use="n2")
    for word in "one", "another":
        project.write("in/n", f"{word}\n")
        project.write("code/draft", f"echo {word}")
        (project / "code/draft").replace(project / "code/say.sh")
        project.run(*site, seconds=PATIENCE)
        assert project.lines("copies/b") == [word, word]
    assert causes(project) == ["success"] * 4
