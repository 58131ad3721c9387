"""Which of a script's calls its next run gets back."""

import signal

import psutil
import pytest
from support.project import until
from support.scripts import python, run_script, start_script, write_script


def bodies(project):
    """Those that have run since the last look."""
    found = project.lines("bodies")
    project.write("bodies")
    return sorted(found)


def test_a_normal_end_forgets_all_but_the_cache(project):
    script = """
        with Executor() as pool:
            for cache in False, True, True:
                pool.options(cache=cache).submit(note, cache)
    """
    run_script(project, script)
    assert bodies(project) == ["False", "True", "True"]
    python(project)
    assert bodies(project) == ["False"]


def test_after_an_exception_only_what_failed_or_has_changed_runs_again(project):
    project.write("helper.py", "def used():\n    return 1\ndef unused():\n    return 1\n")
    project.write("in.txt", "1")
    script = """
        import dataclasses, math, cmath, helper
        FACTOR = 1

        @dataclasses.dataclass
        class Box:
            names: set

        def call(name, value=None):
            note(name)
            return value

        def write(path):
            note("output")
            path.write_text("made")

        with Executor() as pool:
            box = pool.submit(call, "class", Box({"a", "b", "c", "d"}))
            pool.submit(call, "kind", [1])
            pool.submit(call, "installed", math.sin)
            pool.submit(call, "input", Path("in.txt"))
            pool.submit(write, Path("out.txt"))
            pool.submit(lambda: note("global") or FACTOR)
            pool.submit(lambda: note("helper") or helper.used())
            failed = pool.submit(lambda: note("failed") or os.stat("fix"))
            pool.submit(lambda _: note("child"), failed)
        assert type(box.result()) is Box
        raise ValueError("at the end")
    """

    def run(text):
        write_script(project, text)
        assert python(project, expect=1).stderr.endswith("ValueError: at the end\n")
        return bodies(project)

    assert len(run(script)) == 8
    project.write("fix")
    project.write("helper.py", "# moved\ndef used():\n    return 1\ndef unused():\n    return 22\n")
    assert run("\n        # moved" + script) == ["child", "failed"]
    project.write("in.txt", "2")
    project.write("helper.py", "def used():\n    return 2\n")
    edited = script.replace("[1]", "(1,)").replace("math.sin", "cmath.sin")
    changed = ["global", "helper", "input", "installed", "kind"]
    assert run(edited.replace("FACTOR = 1", "FACTOR = 2")) == changed


GATED = """
    def slow():
        note("slow")
        await_file("gate")

    with Executor(2) as pool:
        pool.submit(note, "quick").result()
        pool.submit(slow).result()
"""


def test_ctrl_c_cancels_the_running_calls_and_keeps_the_finished(project):
    write_script(project, GATED)
    run = start_script(project)
    until(lambda: "slow" in project.lines("bodies"))
    run.signal(signal.SIGINT)
    until(lambda: sorted(project.states().values()) == ["cancelled", "done"])
    assert run.process.wait(60) == -signal.SIGINT
    project.write("gate")
    python(project)
    assert bodies(project) == ["quick", "slow", "slow"]


def test_two_live_runs_of_a_script_have_their_own_calls_and_outlive_their_controller(project):
    write_script(project, GATED)
    runs = [start_script(project)]
    until(lambda: "slow" in project.lines("bodies"))
    runs.append(start_script(project))
    until(lambda: project.lines("bodies").count("quick") == 2)
    (controller,) = [
        one for one in psutil.Process(runs[0].pid).children() if "serve" in one.cmdline()
    ]
    controller.kill()
    project.write("gate")
    for run in runs:
        run.finish()
    assert bodies(project) == ["quick", "quick", "slow", "slow"]


def test_the_next_run_takes_over_waiting_calls_with_its_own_options(project):
    script = """
        def cores(n):
            note(f"{n} on {os.environ['JOBYARD_CORES']}")
            await_file("gate")

        with Executor(1, cores=int(sys.argv[1])) as pool:
            futures = [pool.submit(cores, n) for n in range(3)]
            pool.options(cores=9).submit(print).exception()  # so the controller has read the others
            print("queued", flush=True)
    """
    write_script(project, script)
    first = start_script(project, 1)
    until(lambda: first.text and project.lines("bodies"))
    first.kill()
    second = start_script(project, 2)
    until(lambda: "queued" in second.text)
    project.write("gate")
    second.finish()
    assert bodies(project) == ["0 on 1", "1 on 2", "2 on 2"]


def test_a_cached_call_whose_value_is_deleted_runs_again(project):
    script = """
        with Executor(cache=True) as pool:
            print(len(pool.submit(lambda: note("large") or bytes(10_000)).result()))
    """
    assert run_script(project, script) == ["10000"]
    (value,) = (project / ".jobyard/calls").glob("*/values/*")
    value.unlink()
    assert run_script(project, script) == ["10000"]
    assert bodies(project) == ["large", "large"]


def test_a_value_is_not_kept_under_contents_that_it_was_not_made_from(project):
    script = """
        def read(path):
            await_file("gate")
            return path.read_text()

        with Executor(cache=True) as pool:
            (data := Path("data")).write_text("first")
            future = pool.submit(read, data)
            if not os.path.exists("gate"):
                data.write_text("edited")
                Path("gate").touch()
            print(pool.submit(str, future).result())
    """
    assert [run_script(project, script) for _ in range(3)] == [["edited"], ["first"], ["first"]]
    assert len(project.history()) == 4


def test_all_that_a_function_names_is_part_of_a_call(project):
    script = """
        from dataclasses import dataclass, field
        DATA, HERE, LOG = Path("data"), Path.cwd(), Path("log")
        os.environ["RATE"] = "1.5"

        @dataclass
        class Inner:
            sizes: list = field(default_factory=lambda: [1.5])
            lambda_ = 1.5

        class Reader:
            def __init__(self):
                self.path = Path("data")

            def read(self):
                return self.path.read_text()

        def scaled():
            return scaled.factor
        scaled.factor = 1.5

        def write():
            note("write")
            (HERE / LOG).write_text("written")

        with Executor() as pool:
            calls = (
                lambda: DATA.read_text(), lambda: os.environ["RATE"], lambda: Inner().sizes[0],
                Reader().read, scaled,
            )
            print(*(pool.submit(one).result() for one in calls))
            print(*pool.submit(os.listdir, Path("inbox")).result())
            pool.submit(write)
        raise ValueError
    """
    (project / "inbox").mkdir()
    for value, listed in ("1.5", ""), ("2.5", "new"):
        project.write("data", value)
        write_script(project, script.replace("1.5", value))
        assert python(project, expect=1).stdout.splitlines() == [" ".join([value] * 5), listed]
        project.write("inbox/new", "data")
    assert bodies(project) == ["write"]


def test_a_run_with_other_arguments_borrows_from_a_dead_one_and_leaves_it(project):
    script = """
        with Executor(1) as pool:
            for name in "common", sys.argv[1]:
                pool.submit(note, name).result()
        assert os.path.exists("fix")
    """
    write_script(project, script)

    def run(*words, expect=0):
        python(project, "script.py", *words, expect=expect)
        return bodies(project)

    assert run("a", expect=1) == ["a", "common"]
    assert run("b", expect=1) == ["b"]
    project.write("fix")
    assert run("a", "-v") == []
    assert run("c") == ["c"]
    assert run("c") == ["c", "common"]
    assert run("b") == run("a") == []
    assert run("a") == ["a", "common"]


def test_the_scripts_arguments_reach_calls_and_count_where_they_are_read(project):
    project.write("opts.py", "import sys\nRATE = sys.argv[1]")
    script = """
        def late():
            import opts
            return opts.RATE

        with Executor(1, cache=True) as pool:
            print(pool.submit(late).result(), pool.submit(lambda: sys.argv[1]).result())
            pool.submit(note, "other")
    """
    write_script(project, script)
    assert [python(project, "script.py", word).stdout for word in "ab"] == ["a a\n", "b b\n"]
    assert bodies(project) == ["other"]


def test_a_cached_call_runs_again_only_if_its_output_has_gone_or_is_anothers(project):
    script = """
        def train(rate, out):
            note(rate)
            out.write_text(rate)

        with Executor(1, cache=True) as pool:
            pool.submit(train, sys.argv[1], Path("model"))
    """
    write_script(project, script)
    for rate in "11221":
        python(project, "script.py", rate)
    assert bodies(project) == ["1", "1", "2"] and project.read("model") == "1"
    (project / "model").unlink()
    python(project, "script.py", "1")
    assert bodies(project) == ["1"]


@pytest.mark.parametrize("cache", [False, True])
def test_a_file_that_a_text_names_counts_unless_the_calls_write_it(project, cache):
    script = f"""
        def fit(n, data, log, best):
            note(n)
            with open(log, "a") as file:
                print(n, file=file)
            if n == 1:
                Path(best).write_text("better")
            return Path(data).read_text()

        with Executor(1, cache={cache}) as pool:
            fits = [pool.submit(fit, n, "in.csv", "fit.log", "best.pt") for n in range(3)]
            print(pool.submit("".join, fits).result())
        raise ValueError
    """
    write_script(project, script)
    project.write("fit.log", "old")
    project.write("best.pt", "old")
    for data, calls in ("a", 3), ("a", 0), ("b", 3), ("b", 0), ("a", 0):
        project.write("in.csv", data)
        assert python(project, expect=1).stdout == data * 3 + "\n"
        assert len(bodies(project)) == calls


def test_calls_are_repeated_whose_input_was_edited_while_one_ran(project):
    script = """
        def read(path, waits):
            text = Path(path).read_text()
            note(text)
            waits and await_file("gate")
            return text

        with Executor(2) as pool:
            early = pool.submit(read, "in.csv", False).result()
            late = pool.submit(read, "in.csv", True)
            print("queued", flush=True)
            print(early, late.result())
    """
    write_script(project, script)
    project.write("in.csv", "old")
    first = start_script(project)
    until(lambda: len(project.lines("bodies")) == 2)
    first.kill()
    project.write("in.csv", "new")
    second = start_script(project)
    until(lambda: "queued" in second.text)
    project.write("gate")
    assert second.finish().endswith("new new\n")


def test_a_running_call_that_writes_to_its_files_is_found_again(project):
    script = """
        def train(*paths):
            for path in paths:
                Path(path).write_text("started")
            note("train")
            await_file("gate")

        with Executor(1) as pool:
            pool.submit(train, "old.log", Path("new.log"))
            print("queued", flush=True)
    """
    write_script(project, script)
    project.write("old.log", "old")
    first = start_script(project)
    until(lambda: project.lines("bodies"))
    first.kill()
    second = start_script(project)
    until(lambda: "queued" in second.text)
    project.write("gate")
    second.finish()
    assert bodies(project) == ["train"]
