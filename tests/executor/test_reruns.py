"""Which of a script's calls its next run gets back."""

import signal

import psutil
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
