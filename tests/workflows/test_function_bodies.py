"""Jobs whose body is a Python function."""

import json

import pytest


def test_the_job_argument(project):
    project.write("a.in")
    project.write("ref")
    project.workflow("""
        import json

        @wf.rule("show", input={"index": "ref", "reads": ["{s}.in"]}, output="out/{s}.json",
                 params={"items": lambda w: [w.s]}, memory="10M")
        def show(job):
            (job.scratch / "note").touch()
            with open(job.output, "w") as file:
                json.dump([job.id, job.input.index.name, [p.name for p in job.input["reads"]],
                           job.wildcards.s, job.params.items, job.cores, job.memory_mb,
                           job.attempt, wf.config["colour"]], file)
    """)
    project.run("out/a.json", "--set", "colour=red")
    expected = ["show[s=a]", "ref", ["a.in"], "a", ["a"], 1, 10, 1, "red"]
    assert json.loads(project.read("out/a.json")) == expected


def test_closures_helpers_classes_and_multiprocessing(project):
    project.write("tools.py", "def double(n):\n    return 2 * n\n")
    project.workflow("""
        import dataclasses, multiprocessing, tools
        from concurrent.futures import ProcessPoolExecutor

        @dataclasses.dataclass
        class Box:
            value: int

        def square(box):
            return Box(tools.double(box.value) ** 2)

        def add(name, pool, offset):
            @wf.job(name, output=name)
            def body(job):
                with pool(2) as workers:
                    total = sum(box.value for box in workers.map(square, [Box(1), Box(2)]))
                job.output[0].write_text(str(total + offset))

        add("pool", multiprocessing.Pool, 100)
        add("executor", ProcessPoolExecutor, 200)
    """)
    project.run()
    assert (project.read("pool"), project.read("executor")) == ("120", "220")
    assert "Nothing to do" in project.run().stdout


def test_jobs_share_no_state(project):
    project.workflow("""
        import os
        seen = []

        @wf.rule("note", output="{n}.txt")
        def note(job):
            seen.append(job.id)
            job.output[0].write_text(str(len(seen)))
            os.chdir("/")

        wf.target("1.txt", "2.txt")
    """)
    project.run("-j", 1)
    assert project.read("1.txt") == project.read("2.txt") == "1"


def test_an_exception_fails_the_job_and_shows_the_line(project):
    project.workflow("""
        @wf.job("divide", output="half")
        def divide(job):
            job.output[0].write_text("partial")
            print("about to divide")
            1 / 0

        @wf.job("leave")
        def leave(job):
            raise SystemExit(3)
    """)
    text = project.run("-k", expect=1).stderr
    for part in "about to divide", 'workflow.py", line 6', "ZeroDivisionError", "FAILED leave":
        assert part in text
    assert not (project / "half").exists()


def test_what_makes_a_function_stale(project):
    project.write("tools.py", "def used():\n    return 1\n\ndef unused():\n    return 2\n")
    project.workflow("""
        import enum, random, re, tools
        LIMIT, OTHER = 10, 20
        WORDS, PATTERN = {"a", "b", "c", "d"}, re.compile("x+")
        Side = enum.Enum("Side", "left right")

        class Model:
            rate = 0.5

            @staticmethod
            def fit():
                return "linear"

        def helper():
            return "first"

        @wf.job("body")
        def body(job):
            "Does things."
            print(LIMIT, WORDS, PATTERN, Side.left, helper(), Model.fit(), tools.used(), 'end')
            random.random()
    """)
    project.env["PYTHONDONTWRITEBYTECODE"] = "1"  # edits come faster than its stamps can tell
    project.run()

    def stale_after(old, new, file="workflow.py"):
        text = project.read(file)
        assert old in text
        project.write(file, text.replace(old, new))
        jobs = project.json("run", "-n")["jobs"]
        project.write(file, text)
        return jobs[0]["reason"] if jobs else None

    assert not stale_after('"Does things."', '"Does more."\n\n    # A comment.')
    assert not stale_after("10, 20", "10, 21")
    assert not stale_after("return 2", "return 22", "tools.py")
    assert stale_after("'end'", "'fin'") == "its code changed"
    assert "'LIMIT' of the function changed from 10 to 11" in stale_after("10, 20", "11, 20")
    assert "'helper'" in stale_after("first", "second")
    assert "'Model'" in stale_after("linear", "cubic")
    assert "'Model'" in stale_after("0.5", "0.6")
    assert "'Side'" in stale_after("left right", "right left")
    assert "'tools.used'" in stale_after("return 1", "return 11", "tools.py")


@pytest.mark.parametrize(
    "rest", [")(lambda job: print(n))", ", shell='echo {params.n}', params={'n': lambda w: n})"]
)
def test_a_function_that_names_a_loop_variable_is_refused(project, rest):
    sound = """
        def bound(n): return lambda job: print(n)
        for n in range(3):
            same = ["a"]
            wf.job(f"default{n}")(lambda job, n=n: print(n, same))
            wf.job(f"closure{n}")(bound(n))
            wf.job(f"params{n}", shell="echo {params.n}", params={"n": lambda w, n=n: n})
    """
    project.workflow(sound)
    assert "echo 1" in project.run("-n").stdout
    project.workflow(f"{sound}        wf.job(f'late{{n}}'{rest}")
    said = project.run("-n", expect=2).stderr
    assert "workflow.py:8: every job of this function would see the last value of 'n'" in said


def test_helpers_may_share_helpers(project):
    layers = "".join(
        f"def f{n + 1}(): f{n}(), g{n}()\ndef g{n + 1}(): f{n}(), g{n}()\n" for n in range(30)
    )
    project.workflow(f"{layers}wf.job('deep')(lambda job: f30())")
    assert "Would run 1 job." in project.run("-n").stdout


def test_the_defaults_of_a_functions_classes_count(project):
    text = """
        from dataclasses import dataclass, field

        @dataclass
        class Net:
            layers: list = field(default_factory=lambda: [LAYERS])

        @dataclass(slots=True)
        class Settings:
            net: Net = field(default_factory=Net)
            rate: int = RATE
            lambda_ = LAMBDA

        @wf.job("fit", output="out")
        def fit(job):
            one = Settings()
            job.output[0].write_text(f"{one.net.layers[0]}{one.rate}{one.lambda_}")
    """
    for values in "111", "211", "221", "222":
        layers, rate, penalty = values
        edited = text.replace("LAYERS", layers).replace("RATE", rate).replace("LAMBDA", penalty)
        project.workflow(edited)
        project.run()
        assert project.read("out") == values
    assert "Nothing to do" in project.run().text
