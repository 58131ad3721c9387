"""Each mistake is named with its place and a remedy, before anything runs."""

import pytest

# The workflow's body starts on line 2.
MISTAKES = {
    "syntax": ("\nx = 1\nwf.rule('a' output='x'", 3, "syntax error", "Correct this line"),
    "exception": ("import no_such_module", 2, "ModuleNotFoundError", "JOBYARD_TRACEBACK"),
    "exit": ("raise SystemExit('bye')", 2, "exited while", "Let it run"),
    "keyword": ("wf.rule('a', ouput='x')", 2, "'ouput' is not a keyword", "'output'"),
    "foreign keyword": ("wf.job('a', threads=2)", 2, "'threads'", "'cores'"),
    "size": ("wf.job('a', memory='5 gigs')", 2, "memory: '5 gigs'", "500M"),
    "size without unit": ("wf.job('a', memory=500)", 2, "number of bytes", "500M"),
    "duration": ("wf.job('a', time='5 mints')", 2, "time: '5 mints'", "1h30m"),
    "same name": ("wf.job('a')\nwf.job('a')", 3, "defined at workflow.py:2", "Rename"),
    "no body": ("wf.rule('a', output='x')", 2, "nothing to make them", "shell="),
    "no argument": ("wf.job('a')(lambda: 1)", 2, "one argument", "(job)"),
    "async": ("@wf.job('a')\nasync def a(job): pass", 2, "async", "plain function"),
    "unsendable": (
        "import threading\nlock = threading.Lock()\nwf.job('a')(lambda job: lock)",
        *(4, "cannot be sent", "inside the function"),
    ),
    "placeholder": ("wf.job('a', shell='cat {inptu}')", 2, "{inptu}", "Did you mean {input}?"),
    "bare wildcard": ("wf.rule('a', output='{s}', shell='ls {s}')", 2, "{s}", "{wildcards.s}"),
    "bare parameter": ("wf.job('a', params={'n': 1}, shell='ls {n}')", 2, "{n}", "{params.n}"),
    "format": ("wf.job('a', params={'n': 1}, shell='ls {params.n:.2f}')", 2, "flag", ":raw"),
    "name of a path": (
        "wf.job('a', output={'table': 'x'}, shell='ls {output.tabel}')",
        *(2, "{output.tabel}", "'table'"),
    ),
    "arithmetic": (
        "wf.job('a', params={'n': 'x'}, shell='echo $(( {params.n} ))')",
        *(2, "not a whole number", "Only numbers"),
    ),
    "unbound wildcard": (
        "wf.rule('a', input='{smaple}.in', output='{sample}.out', shell='true')",
        *(2, "{smaple}", "'sample'"),
    ),
    "unequal wildcards": (
        "wf.rule('a', output=['{s}.out', 'log'], shell='true')",
        *(2, "different wildcards", "same wildcards"),
    ),
    "constraint": ("wf.rule('a', output='{s,[}', shell='true')", 2, "regular expression", "like"),
    "wildcard in a target": ("wf.target('{s}.out')", 2, "has the wildcard {s}", "expand()"),
    "no target": ("wf.rule('a', output='{s}.out', shell='true')", 1, "no target", "wf.target"),
    "expand": ("expand('{a}{b}', a=[1])", 2, "no values for {b}", "b=[...]"),
    "expand with zip": ("expand('{a}{b}', zip, a=[1], b=[2])", 2, "name=values", "use zip()"),
    "formatted wildcard": ("expand('{n:03d}', n=[1])", 2, "have a format", '"{value:03d}"'),
    "foreign resource": ("wf.job(name='a', resources={'mem_mb': 9})", 2, "'mem_mb'", "memory="),
    "setting": ("wf.config['data']", 2, "'data' has no value", "--set data=VALUE"),
    "input function": (
        "def reads(w):\n    return {}[w.s]\n"
        "wf.rule('a', input=reads, output='{s}.out', shell='true')\nwf.target('x.out')",
        *(3, "KeyError: 'x' (planning a[s=x])", "Correct this line"),
    ),
    "missing input": (
        "wf.rule('a', input='workflow.pi', output='x', shell='true')",
        *(2, "a needs the input 'workflow.pi'", "Did you mean 'workflow.py'?"),
    ),
    "missing input far down": (
        "wf.rule('a', input='{s}.in', output='{s}.mid', shell='true')\n"
        "wf.rule('b', input='x.mid', output='end', shell='true')",
        *(2, "a[s=x] needs the input 'x.in'", "Create the file"),
    ),
    "cycle": (
        "wf.rule('a', input='y', output='x', shell='true')\n"
        "wf.rule('b', input='x', output='y', shell='true')",
        *(2, "cycle through 'y': b needs a needs b", "another name"),
    ),
    "cycle by after": ("wf.job('a', after='a')", 2, "cycle: a needs a", "`after`"),
    "unknown after": ("wf.job('total')\nwf.job('b', after='totl')", 3, "'totl'", "'total'"),
    "recursion": (
        "wf.rule('unzip', input='{s}.gz', output='{s}', shell='true')\nwf.target('x')",
        *(2, "without end: x needs x.gz needs x.gz.gz", "constrain"),
    ),
    "recursion by function": (
        "wf.rule('a', input=lambda w: w.s + 'x', output='{s}', shell='true')\nwf.target('x')",
        *(2, "without end", "constrain"),
    ),
    "two producers": (
        "wf.rule('a', output='x', shell='true')\nwf.rule('b', output='x', shell='true')",
        *(3, "two jobs make 'x': a (workflow.py:2) and b", "of its own"),
    ),
    "output in an output": (
        "wf.job('a', output=directory('d'), shell='true')\nwf.job('b', output='d/x', shell='true')",
        *(3, "two jobs make 'd/x'", "of its own"),
    ),
    "ambiguity": (
        "wf.rule('a', output='{s}.txt', shell='true')\n"
        "wf.rule('b', output='x.{e}', shell='true')\nwf.target('x.txt')",
        *(3, "'x.txt' can be made by a[s=x] (workflow.py:2) and by b[e=txt]", "Constrain"),
    ),
}


@pytest.mark.parametrize("body, line, problem, remedy", MISTAKES.values(), ids=MISTAKES)
def test_mistake(project, body, line, problem, remedy):
    project.workflow(body)
    first, second = project.run(expect=2).stderr.splitlines()
    assert first.startswith(f"error: workflow.py:{line}: ")
    assert problem in first
    assert remedy in second


def test_a_mistake_in_an_imported_file_is_placed_there(project):
    project.write("rules.py", "def add(wf):\n    wf.job('a', cores=0)\n")
    project.workflow("import rules; rules.add(wf)")
    assert "error: rules.py:2: cores: 0" in project.run(expect=2).stderr


def test_a_file_named_like_a_standard_module_is_not_imported(project):
    for name in "queue", "random", "statistics":
        project.write(f"{name}.py", "raise SystemExit('imported')")
    project.write("helper.py", "TEXT = 'mine'")
    project.workflow("""
        @wf.job("a", output="out")
        def a(job):
            import helper, statistics
            job.output[0].write_text(helper.TEXT)
    """)
    project.run()
    assert project.read("out") == "mine"


def test_a_block_of_lines_is_not_run_as_separate_jobs(project):
    reply = project.run("-", stdin="if false; then\n  touch harm\nfi\n", expect=2)
    assert "standard input:3: `fi` is part of a block" in reply.stderr
    assert not (project / "harm").exists()


def test_no_workflow(project):
    assert "there is no file 'workflow.py'" in project.run(expect=2).stderr
    project.write("workflow.py", "x = 1")
    assert "wf = Workflow()" in project.run(expect=2).stderr


def test_a_job_that_exits_0_without_its_output_fails(project):
    project.workflow("""
        wf.job("forgets", output="x", shell="true")
        wf.job("folder", output="y", shell="mkdir y")
    """)
    text = project.run("-k", "--output-wait", 0, expect=1).stderr
    for part in "x was not made", "write each declared output", "y is a folder, so it needs":
        assert part in text
