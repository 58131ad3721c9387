"""`Executor` on this machine, as a `concurrent.futures.Executor`."""

from support.project import until
from support.scripts import ExecutorRuns, run_script, start_script, write_script


class TestRuns(ExecutorRuns):
    pass


def test_it_does_what_the_standard_executors_do(project):
    script = """
        import asyncio, concurrent.futures, functools

        @functools.cache
        def load(depth):
            return load(depth - 1) if depth else os.urandom(8)

        async def through_asyncio(pool):
            return await asyncio.get_running_loop().run_in_executor(pool, pow, 2, 5)

        with Executor(1) as pool:
            assert isinstance(pool, concurrent.futures.Executor)
            assert list(pool.map(pow, [2, 3], [2, 2], chunksize=5)) == [4, 9]
            assert list(pool.map(abs, range(-3, 0), buffersize=1)) == [3, 2, 1]
            assert asyncio.run(through_asyncio(pool)) == 32
            assert len({pool.submit(load, 1).result() for _ in range(3)} - {load(1)}) == 1

            blocker = pool.submit(await_file, "gate")
            while not blocker.running():
                time.sleep(0.01)
            unwanted, wanted = pool.submit(note, "unwanted"), pool.submit(note, "wanted")
            child = pool.submit(note, unwanted)
            assert not blocker.cancel() and unwanted.cancel() and unwanted.cancelled()
            assert wait([unwanted, child], timeout=60).done == {unwanted, child}
            assert child.cancelled()
            try:
                next(pool.map(note, ["late"] * 2, timeout=0.05))
            except TimeoutError:
                Path("gate").touch()
            assert set(as_completed([blocker, wanted])) == {blocker, wanted}

            blocker = pool.submit(lambda: note("blocker") or await_file("second gate"))
            while not blocker.running():
                time.sleep(0.01)
            rest = [pool.submit(note, "rest") for _ in range(3)]
            pool.shutdown(wait=False, cancel_futures=True)
            assert all(one.cancelled() for one in rest)
            Path("second gate").touch()
        assert blocker.result(0) is None
        try:
            pool.submit(print)
        except RuntimeError as error:
            print(error)
    """
    assert run_script(project, script) == ["cannot schedule new futures after shutdown"]
    assert project.lines("bodies") == ["wanted", "blocker"]


def test_failures_arrive_as_themselves_and_alone(project):
    script = """
        import signal, threading

        class Diverged(Exception):
            def __init__(self, step, loss):
                super().__init__(f"at step {step}")
                self.loss = loss

        def diverge():
            print("about to")
            raise Diverged(3, 1.5)

        def flaky():
            assert os.environ["JOBYARD_ATTEMPT"] == "2"

        with Executor(2) as pool:
            bystander = pool.submit(await_file, "gate")
            failed = pool.submit(diverge)
            child = pool.submit(print, {"nested": [pool.submit(print, failed)]})
            for future in (
                child,
                pool.submit(signal.raise_signal, signal.SIGKILL),
                pool.submit(os._exit, 0),
                pool.submit(sys.exit, 4),
                pool.submit(threading.Lock),
                pool.options(time="0.1s").submit(time.sleep, 60),
                pool.options(cores=3).submit(print),
            ):
                print(failure(future).splitlines()[0])
            Path("gate").touch()
            assert pool.options(retries=1).submit(flaky).result() is bystander.result()
        assert isinstance(failed.exception(), Diverged) and failed.exception().loss == 1.5
    """
    expected = (
        *("Diverged: at step 3", "killed by SIGKILL", "left before it returned", "SystemExit: 4"),
        *("TypeError: cannot pickle", "out of time", "needs 3 cores"),
    )
    for line, words in zip(run_script(project, script), expected, strict=True):
        assert words in line
    (job,) = [name for name in project.jobs() if name.startswith("diverge")]
    log = project.json("logs", job)
    assert "about to" in str(log) and "Diverged: at step 3" in str(log)


def test_mistakes_are_refused_at_once_and_by_name(project):
    script = """
        import threading
        LOCK = threading.Lock()

        def fit(data, guard=None):
            return data

        def guarded():
            return LOCK

        with Executor() as pool:
            for mistake in (
                lambda: pool.submit(fit, 1, [LOCK]),
                lambda: pool.submit(guarded),
                lambda: pool.options(mem="1G"),
                lambda: Executor(on="slurn"),
                lambda: Executor(0),
                lambda: os.chdir("..") or pool.submit(fit, 1),
            ):
                try:
                    mistake()
                except Exception as error:
                    print(*str(error).split())
    """
    expected = (
        *("the argument 'guard' of fit cannot be pickled", "'LOCK', which guarded uses,"),
        *(
            "Did you mean 'memory'?",
            "Did you mean 'slurm'?",
            "greater than 0",
            "has left that folder",
        ),
    )
    for line, words in zip(run_script(project, script), expected, strict=True):
        assert words in line


def test_no_two_calls_draw_the_same_numbers_by_accident(project):
    script = """
        import random
        import numpy as np
        SEEDED, LOOSE = np.random.default_rng(1), random.Random()
        random.seed(1)

        def draw(given):
            drawn = [one.random() for one in (SEEDED, LOOSE, given, random, np.random)]
            random.seed(2), np.random.seed(2)
            return drawn

        with Executor(2) as pool:
            for row in pool.map(draw, [np.random.default_rng()] * 6):
                print(*row)
            seeded = random.Random(3)
            assert pool.submit(seeded.random).result() == seeded.random()
    """
    first, second = ([line.split() for line in run_script(project, script)] for _ in range(2))
    assert len({number for row in first for number in row}) == 30
    assert [row[0] for row in first] == [row[0] for row in second]
    assert len({number for row in first + second for number in row[1:]}) == 48


def test_no_call_sees_what_another_did_to_its_object_or_draws_its_numbers(project):
    project.write("late.py", "import random\nrng = random.Random(4)")
    project.write(
        "model.py", "import random\nclass M: pass\nmodel = M()\nmodel.rng = random.Random(1)"
    )
    script = """
        import operator, random, model
        STATE = {"rng": random.Random(2)}

        class Tally(list):
            def add(self, value):
                self.append(value)
                return len(self)
            __call__ = add

        def draw(rng=random.Random(3)):
            import late
            return [one.random() for one in (STATE["rng"], rng, model.model.rng, late.rng)]

        rows = []
        for _ in range(2):  # each has new processes
            with Executor(1) as pool:
                rows.append(pool.submit(draw).result())
                rows.append(pool.submit(operator.call, draw).result())  # as joblib and Dask do
                print(*pool.map(Tally().add, "ab"), *pool.map(Tally(), "ab"))
        print(len({number for row in rows for number in row}))
    """
    assert run_script(project, script) == ["1 1 1 1", "1 1 1 1", "16"]


def test_a_call_gets_what_the_script_has_assigned_to_a_modules_constant(project):
    project.write("config.py", "RATE = -1\nNAME: str = 'a'\ndef both():\n    return RATE, NAME")
    script = """
        import config
        with Executor(1, cache=True) as pool:
            for config.RATE, config.NAME in (-1, "a"), (2, None), (float("inf"), "b"):
                print(*pool.submit(config.both).result())
    """
    assert run_script(project, script) == ["-1 a", "2 None", "inf b"]


def test_a_call_gets_other_changes_to_a_module_or_is_refused(project):
    project.write(
        "config.py",
        "import os\nSTEPS, PID, LOCK, TABLE = 10**3, os.getpid(), None, dict(x=0)\nSIZES = [1]\n"
        "class Model:\n    depth = 1\ndef show():\n    return STEPS, TABLE, SIZES, Model.depth",
    )
    script = """
        import config, fractions, threading
        from config import TABLE as table
        with Executor(1, cache=True) as pool:
            config.LOCK = threading.Lock()
            for n in 2, 3:
                config.STEPS, table["x"], config.Model.depth = fractions.Fraction(n), n, n
                list.append(config.SIZES, n)
                print(*pool.submit(config.show).result())
            print(pool.submit(lambda: config.PID == os.getpid()).result())
            try:
                pool.submit(lambda: config.LOCK)
            except Exception as error:
                print("config.LOCK" in str(error))
    """
    shown = ["2 {'x': 2} [1, 2] 2", "3 {'x': 3} [1, 2, 3] 3"]
    assert run_script(project, script) == [*shown, "True", "True"]


def test_a_call_that_has_all_cores_can_wait_for_calls_of_its_own(project):
    script = """
        def outer(n):
            with Executor(1) as inner:
                return inner.submit(abs, n).result(30)

        with Executor(1, cores=os.cpu_count()) as pool:
            print(*pool.map(outer, [-1, -2]))
    """
    assert run_script(project, script) == ["1 2"]


def test_queued_calls_keep_their_code_and_their_arguments(project):
    project.write("helper.py", "def word():\n    return 'old'")
    project.write("lazy.py", "WORD = 'old'")
    script = """
        import helper, importlib

        def words(given, alias):
            import lazy
            return helper.word(), lazy.WORD, WORD, *given, given is alias

        with Executor(1) as pool:
            WORD, given = "old", ["old"]
            gate = pool.submit(await_file, "gate")
            old = pool.submit(lambda _, *args: words(*args), gate, given, given)
            WORD = given[0] = "new"
            for file in Path("helper.py"), Path("lazy.py"):
                file.write_text(file.read_text().replace("old", "newer"))
            importlib.reload(helper)
            new = pool.submit(words, given, given)
            Path("gate").touch()
        print(*old.result(), *new.result())
    """
    assert run_script(project, script) == ["old old old old True newer newer new new True"]


def test_a_large_argument_is_stored_once_until_no_call_needs_it(project):
    script = """
        import numpy as np
        table, words = np.ones(200_000), [str(n) for n in range(200_000)]

        def use(n, nested, words):
            await_file("gate")
            nested["table"][0] += n
            return nested["table"][0] + len(words)

        with Executor(1) as pool:
            futures = [pool.submit(use, n, {"n": n, "table": table}, words) for n in range(4)]
            print("queued", flush=True)
            assert [one.result() for one in futures] == [200_001 + n for n in range(4)]
            await_file("end")
    """

    def large_files():
        files = (project / ".jobyard").rglob("*")
        return [one for one in files if one.is_file() and one.stat().st_size > 1_000_000]

    write_script(project, script)
    run = start_script(project)
    until(lambda: run.text)
    assert len(large_files()) == 2
    project.write("gate")
    until(lambda: not large_files(), pause=0.3)
    project.write("end")
    run.finish()


def test_two_executors_share_futures_and_the_script_waits_for_both(project):
    script = """
        first = Executor(1).submit(lambda: time.sleep(0.2) or "passed on")
        Executor(1).submit(note, first)
    """
    run_script(project, script)
    assert project.lines("bodies") == ["passed on"]
    until(lambda: not project.processes() and not list((project / ".jobyard/queue").glob("*.*s")))


def test_a_call_goes_on_from_its_checkpoint(project):
    script = """
        def train():
            saved = Path(os.environ["JOBYARD_CHECKPOINT"], "state")
            if not saved.exists():
                saved.write_text("half")
                sys.exit(85)
            return saved.read_text()

        with Executor(1) as pool:
            print(pool.options(checkpoint=True).submit(train).result())
            print(pool.submit(os.getenv, "JOBYARD_CHECKPOINT").result())
    """
    assert run_script(project, script) == ["half", "None"]
