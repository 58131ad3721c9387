"""The values and variables that a job uses decide its result, and are the ones that it gets."""

import json
import os
import subprocess
import sys

import pytest
from support.scripts import python, run_script, write_script

from jobyard.plan.references.variables import names_read

IMPORTS = """
import collections as c, dataclasses, enum, functools, io, os, random, re, string, struct, threading
import bz2, cmath, gzip, logging, math, numpy
from pathlib import Path
"""
CLASS = "class V:\n    "
# Each sets V, with one word or the other in place of the @@.
PAIRS = [
    ("V = re.compile('@@')", "a", "b"),
    ("V = re.compile('a', @@)", "0", "re.I"),
    ("V = [re.compile('@@').match]", "a", "b"),
    ("V = '{:.@@f}'.format", "1", "4"),
    ("V = {'s': @@}.get", "1", "2"),
    ("V = {'s': @@}.values()", "1", "2"),
    ("V = string.Template('@@').substitute", "a", "b"),
    ("V = random.Random(@@).choice", "1", "2"),
    ("V = @@.compress", "gzip", "bz2"),
    ("V = @@.sqrt", "math", "cmath"),
    ("V = numpy.@@", "sin", "cos"),
    ("V = numpy.@@.reduce", "add", "multiply"),
    ("V = struct.Struct('@@').pack", "<I", ">I"),
    ("V = c.defaultdict(lambda: @@)", "1", "2"),
    ("V = c.namedtuple('R', '@@')(1, 9)", "lo hi", "hi lo"),
    ("V = @@([1])", "list", "tuple"),
    ("V = @@(a=1)", "dict", "c.Counter"),
    ("V = @@('a')", "str", "Path"),
    ("V = @@()", "set", "dict"),
    ("V = @@ | None", "int", "str"),
    ("def V(): pass\nV.limit = @@", "1", "2"),
    ("V = functools.singledispatch(lambda x: 0)\nV.register(int, lambda x: @@)", "1", "2"),
    (CLASS + "x = property(lambda s: 0, lambda s, v: @@)", "1", "2"),
    (CLASS + "x = functools.cached_property(lambda s: @@)", "1", "2"),
    (CLASS + "lambda_ = @@", "1", "2"),
    (CLASS + "def __reduce__(s): raise TypeError\nV = V(); V.x = @@", "1", "2"),
    ("@dataclasses.dataclass\n" + CLASS + "@@", "a: int; b: int", "b: int; a: int"),
    ("class D(dict):\n    def __missing__(s, k): return @@\nV = D()", "1", "2"),
    ("class S(str):\n    def tidy(s): return @@\nV = S('a')", "1", "2"),
    ("E = enum.Enum('E', 'a b c d e')\nV = set(E) - {E.@@}", "a", "b"),
    ("V = {k: lambda: @@ for k in set('abcdef')}", "1", "2"),
    ("V = random.random, numpy.random.rand, os.environ.get, threading.Lock(), @@", "1", "2"),
    ("V = logging.getLogger('a').info, print, random.Random().random, @@", "1", "2"),
]


def test_values_that_differ_are_told_apart_and_equal_ones_are_alike_in_every_process(tmp_path):
    cases = [code.replace("@@", word) for code, *words in PAIRS for word in words]
    script = f"""{IMPORTS}
import json, jobyard.formats.builder
from jobyard.formats.describe import describe_fully
found = []
for code in {cases!r}:
    exec(compile(code, "case.py", "exec"))
    found.append(describe_fully(V))
print(json.dumps(found))"""
    (tmp_path / "cases.py").write_text(script)
    first, second = (
        json.loads(
            subprocess.check_output(
                [sys.executable, tmp_path / "cases.py"], env=os.environ | {"PYTHONHASHSEED": seed}
            )
        )
        for seed in "12"
    )
    assert [code for code, a, b in zip(cases, first, second, strict=True) if a != b] == []
    assert [row for n, row in enumerate(PAIRS) if first[2 * n] == first[2 * n + 1]] == []


NAMED = """
import os, re
import gzip as codec
from collections import defaultdict, namedtuple
PATTERN, TABLE = re.compile("apple"), defaultdict(lambda: "apple")
PAIR, SHOW, KEY = namedtuple("P", "apple")(1), "apple{}".format, "RATE"
@wf.job("named", output="named")
def _(job): job.output[0].write_text(f"{PATTERN.pattern} {TABLE[0]} {PAIR} {SHOW(1)}")
@wf.job("module", output="module")
def _(job): job.output[0].write_text(codec.__name__ + os.environ.get(KEY, ""))
@wf.job("given", output="given", params={"p": PATTERN})
def _(job): job.output[0].write_text(job.params.p.pattern)
@wf.job("varying", output="varying", params=lambda _: {"p": PATTERN})
def _(job): job.output[0].write_text(job.params.p.pattern)
"""


def is_current(project, *arguments):
    return "Nothing to do" in project.run(*arguments).text


def test_an_edit_to_a_named_or_given_value_reruns_its_jobs(project):
    project.workflow(NAMED)
    project.run()
    assert is_current(project)
    project.workflow(NAMED.replace("apple", "pear").replace("gzip", "bz2"))
    project.run()
    found = [project.read(name) for name in ("named", "module", "given", "varying")]
    assert found == ["pear pear P(pear=1) pear1", "bz2", "pear", "pear"]
    assert is_current(project)


def test_code_and_parameters_are_described_as_the_first_release_did(project):
    project.workflow(NAMED)
    show = """
from jobyard.formats.python_file import load
from jobyard.model.records import Source
print(*(job.rule.recipe(job) for job in load(Source(file="workflow.py")).jobs), sep="\\n")"""
    lines = subprocess.check_output([sys.executable, "-c", show], cwd=project.path, text=True)
    assert [eval(line) for line in lines.splitlines()] == RELEASED


RELEASED = [
    (
        "f664be335854fcd333143e235aaff426 [[], ['named'], {}, {}]",
        {
            "'PAIR' of the function": "[1]",
            "'PATTERN' of the function": "Pattern",
            "'SHOW' of the function": "format",
            "'TABLE' of the function": "{}",
        },
    ),
    (
        "b23bd2428d5076b31d79d6bdc1351993 [[], ['module'], {}, {}]",
        {"'KEY' of the function": "'RATE'"},
    ),
    ("6f383aab879b6b717995c52af1d2a5b2 [[], ['given'], {}, {}]", {"p": "Pattern"}),
    ("6f383aab879b6b717995c52af1d2a5b2 [[], ['varying'], {}, {}]", {"p": "Pattern"}),
]  # as 0.1.0 printed it


def test_a_result_that_has_no_conditions_takes_them_as_they_are(project):
    project.workflow(NAMED)
    usual = project.command
    old = "from jobyard.formats.python_rule import PythonRule as R; R.conditions = lambda *_: None"
    project.command = [usual[0], "-c", f"{old}\nfrom jobyard.cli import main; main()"]
    project.run()
    project.command, project.env["RATE"] = usual, "1"
    assert "Nothing to do" in project.run().text
    project.workflow(NAMED.replace("apple", "pear"))
    project.run()
    assert project.read("given") == "pear"


HELPERS = """
import threading
SETTINGS, LIMIT, LOCK = {"cutoff": 1}, 1, threading.Lock()
class Model:
    rate = 1
def setup(value):
    global LIMIT
    LIMIT = Model.rate = SETTINGS["cutoff"] = value
def show(table=SETTINGS):
    with LOCK:
        return f"{SETTINGS['cutoff']} {LIMIT} {Model.rate} {table['cutoff']}"
"""


def test_a_job_gets_what_the_workflow_has_changed_in_a_module(project):
    project.write("h.py", HELPERS)
    project.write("derived.py", "import h\nTWICE = 2 * h.LIMIT\n")
    project.workflow("""
        import h
        h.setup(wf.config.get("cutoff", 5))
        import derived
        @wf.job("named", output="named")
        def _(job): job.output[0].write_text(f"{h.show()} {derived.TWICE}")
        @wf.job("given", output="given", params=lambda _: {"show": h.show})
        def _(job): job.output[0].write_text(job.params.show())
        @wf.job("inside", output="inside")
        def _(job):
            import h
            job.output[0].write_text(h.show())
    """)
    for arguments, n in ((), 5), (("--set", "cutoff=7"), 7):
        project.run(*arguments)
        assert project.read("named") == f"{n} {n} {n} {n} {2 * n}"
        assert project.read("given") == project.read("inside") == f"{n} {n} {n} {n}"
        assert is_current(project, *arguments)


def test_a_value_that_the_workflow_has_left_alone_is_the_jobs_own(project):
    project.write("h.py", "import os\nPID, LIMIT = os.getpid(), 1\n")
    project.workflow("""
        import h, os
        h.LIMIT = 2
        @wf.job("a", output="a")
        def _(job): job.output[0].write_text(f"{h.PID == os.getpid()} {h.LIMIT}")
    """)
    project.run()
    assert project.read("a") == "True 2"


def test_a_change_that_cannot_reach_the_job_is_refused(project):
    project.write("h.py", HELPERS)
    project.workflow("""
        import h, threading
        h.LOCK = threading.Lock()
        wf.job("first", output="first", shell="touch {output}")
        @wf.job("a", input="first", output="a")
        def _(job): job.output[0].write_text(h.show())
    """)
    assert "has changed h.LOCK" in project.run(expect=2).stderr
    assert not (project / "first").exists()


BOOKKEEPING = """
import config, functools, sqlite3, time
START, SCALE = time.time(), 2 * config.RATE
SEEN, TIMES, MEMO, SPENT, _connection, _mode, _other = [], {}, {}, 0, None, None, None
def timed(function):
    @functools.wraps(function)
    def wrapper():
        wrapper.last = time.time()
        wrapper.seconds += time.time()
        return function()
    wrapper.seconds = 0
    return wrapper
def connect():
    global _connection
    if _connection is None:
        _connection = sqlite3.connect(":memory:")
    return _connection
def reconnect(path):
    global _other
    _other = sqlite3.connect(path)
def mode():
    global _mode
    if _mode is None:
        _mode = "usual"
    return _mode
def set_mode(value):
    global _mode
    _mode = value
def fetch(key):
    global SPENT
    SPENT += time.time()
    TIMES[key] = time.time()
    if key not in MEMO:
        MEMO[key] = key, time.time()
    return MEMO[key][0]
@timed
def one(): return connect().execute("select 1").fetchone()[0]
@functools.lru_cache
def scale(x): return x * SCALE + bool(_other)
"""


def test_only_what_a_job_can_read_counts_and_bookkeeping_does_not(project):
    project.write("config.py", "RATE = 1")
    project.write("h.py", BOOKKEEPING)
    project.workflow("""
        import config, time
        config.RATE = wf.config.get("rate", 2)
        import h
        h.SEEN.append(time.time())
        h.one(), h.fetch(1), h.set_mode(f"m{config.RATE}")
        @wf.job("named", output="named")
        def _(job): job.output[0].write_text(f"{h.scale(h.one())} {h.mode()}")
        @wf.job("inside", output="inside")
        def _(job):
            import h as other
            from h import fetch
            job.output[0].write_text(f"{other.scale(fetch(other.one()))} {other.mode()}")
        @wf.job("any", output="any")
        def _(job):
            import config
            job.output[0].write_text(str(getattr(config, "rate".upper())))
        h.reconnect(":memory:")
    """)
    for arguments, n in ((), 2), (("--set", "rate=3"), 3):
        project.run(*arguments)
        assert project.read("named") == project.read("inside") == f"{2 * n} m{n}"
        assert project.read("any") == str(n)
        assert is_current(project, *arguments)


def test_a_cached_call_counts_only_what_it_can_read(project):
    project.write("config.py", "RATE = 1")
    project.write("h.py", BOOKKEEPING)
    script = """
        import config, time
        config.RATE = int(sys.argv[1])
        import h
        h.SEEN.append(time.time())
        h.one(), h.fetch(1), h.set_mode(sys.argv[2])
        def named(): return h.scale(h.fetch(h.one())), h.mode(), time.time()
        def inside():
            import h
            return h.scale(h.fetch(h.one())), h.mode(), time.time()
        with Executor(1, cache=True) as pool:
            print(*pool.submit(named).result(), *pool.submit(inside).result())
    """
    write_script(project, script)
    runs = [
        python(project, "script.py", *words).stdout.split() for words in ("2a", "2a", "3a", "3b")
    ]
    assert runs[0] == runs[1]
    assert [run[:2] + run[3:5] for run in runs[1:]] == [[*"4a4a"], [*"6a6a"], [*"6b6b"]]


def test_a_table_that_no_call_reads_is_not_pickled(project):
    project.write(
        "data.py",
        "class Loud:\n    def __reduce__(self):\n        print('!')\n        return Loud, ()\n"
        "TABLE, LATER = {}, {}\nTABLE[0] = Loud()\ndef f(): return 1",
    )
    script = """
        import data
        data.LATER[0] = data.Loud()
        with Executor(1) as pool:
            print(pool.submit(data.f).result())
    """
    assert run_script(project, script) == ["1"]


def test_a_job_can_use_a_cached_helper_of_the_workflow(project):
    project.workflow("""
        import functools
        @functools.lru_cache(maxsize=5)
        def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
        @wf.job("a", output="a")
        def _(job): job.output[0].write_text(f"{fib(50)} {fib.cache_info().maxsize}")
    """)
    project.run()
    assert project.read("a") == "12586269025 5"


def test_a_variable_that_code_only_sets_does_not_count(project):
    project.write("s.py", "import os\nos.environ['MODE'] = 'a'\nprint('NAME')\n")
    project.workflow("""
        import os
        wf.job("script", output="script", shell="python3 s.py > {output}; : ${TERM_PROGRAM-}")
        @wf.job("function", output="function")
        def _(job):
            os.environ["MODE"] = "a"
            job.output[0].write_text("NAME")
    """)
    project.run()
    project.env |= {"MODE": "b", "NAME": "b", "TERM_PROGRAM": "other"}
    assert is_current(project)


def test_variables_count_wherever_the_users_code_reads_them(project):
    project.write("lib.py", "import os\ndef setting(name): return os.environ.get(name, '')\n")
    project.write("s.py", "from lib import setting\nprint(setting('RATE'), setting('TMPDIR'))\n")
    project.write("s.sh", "echo $RATE\n")
    project.workflow("""
        from lib import setting
        KEY = "RATE"
        wf.job("py", output="py", shell="python3 s.py > {output}")
        wf.job("sh", output="sh", shell="sh s.sh > {output}")
        wf.job("fixed", output="fixed", shell="sh s.sh | tee -a ran > {output}", env={"RATE": "0"})
        @wf.job("named", output="named")
        def _(job): job.output[0].write_text(setting(KEY))
        @wf.job("given", output="given", params={"key": "RATE"})
        def _(job): job.output[0].write_text(setting(job.params.key))
    """)
    project.run()
    for value in "secret-1", "secret-2":
        project.env["RATE"] = value
        assert "variable RATE" in project.jobyard("why", "py").stdout
        project.run()
        assert {project.read(name).split()[0] for name in ("py", "sh", "named", "given")} == {value}
    project.env |= {"TMPDIR": str(project.path), "OTHER": "1"}
    assert is_current(project) and project.lines("ran") == ["0"]
    stored = (path for path in (project / ".jobyard").rglob("*") if path.is_file())
    assert not any(b"secret-" in path.read_bytes() for path in stored)


@pytest.mark.parametrize(
    "before, is_inherited",
    [
        ("N=1", False),
        ("export N='a b' M=2", False),
        ("cd a; N=$(date -d $(x)) # why", False),
        ("if a; then\nb\nfi\nf() {\n:\n}\ncase a in\nb) ;;\nesac\necho 'if (' done\nN=1", False),
        ("N=${N:-1}", True),
        ("N=1 python a.py", True),
        ("N=1 \\\npython a.py", True),
        ("if a; then\nN=1\nfi", True),
        ("if a; then b; N=1; fi", True),
        ("for a in $b; do\nN=1\ndone", True),
        ("case a in\nb)\nN=1\n;;\nesac", True),
        ("f() {\nN=1\n}", True),
        ("(\nN=1\n)", True),
        ("a &&\nN=1", True),
        ("cat <<E\nN=1\nE", True),
        ("echo '\nN=1\n'", True),
    ],
)
def test_only_an_assignment_that_is_sure_to_apply_hides_a_variable(before, is_inherited):
    assert ("N" in names_read(f"{before}\necho $N\n")) == is_inherited


def test_a_longer_array_reruns_tasks_whose_helper_reads_its_size(project):
    project.write("job.sh", "#!/bin/sh\n#SBATCH --array=0-1\npython3 shard.py >>ran\n")
    project.write("shard.py", "import size\n")
    project.write("size.py", "import os\nprint(os.environ['SLURM_ARRAY_TASK_COUNT'])\n")
    for arguments in (), ("--array=0-2",), ("--array=0-2",):
        project.run("job.sh", *arguments)
    assert project.lines("ran") == [*"22333"]
