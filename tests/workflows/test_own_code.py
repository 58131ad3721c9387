"""The user's own files count without being declared, and nothing else reruns a job."""

import os
import shutil
import subprocess
import sys

import pytest
from support.project import until

from jobyard.model.fingerprint import Fingerprint

SCALE = {
    "scripts/scale.py": "from lib import constants\nprint(constants.FACTOR)\n",
    "scripts/lib/__init__.py": "",
    "scripts/lib/constants.py": "from .base import (  # the one\n    FACTOR,\n)\n",
    "scripts/lib/base.py": "FACTOR = 2\n",
    "scripts/unused.py": "",
}
CALL = "python3 -B scripts/scale.py"
RULE = f"wf.rule('a', output='out', shell='{CALL} > {{output}}')"
FORMATS = {
    "workflow.py": "from jobyard import *; wf = Workflow()\n" + RULE,
    "list.txt": f"{CALL} > out\n",
    "job.sh": f'#!/bin/bash\n#SBATCH -c 1\ncd "$SLURM_SUBMIT_DIR"\nsrun -n 1 {CALL} > out\n',
    "scripts/job.py": "#!/usr/bin/env python3\n#SBATCH -c 1\nimport lib.constants\n",
    "job.sub": "executable = wrapper.sh\noutput = out\nshould_transfer_files = NO\nqueue\n",
    "Snakefile": "rule a:\n output: 'out'\n params: s='scripts/scale.py'\n"
    " shell: 'python3 -B {params.s} > {output}'\n",
    "script.smk": "rule a:\n output: touch('out')\n script: 'scripts/scale.py'\n",
    "filled.smk": "rule a:\n output: 'out'\n params: s='scripts/scale.py'\n"
    " run:\n  shell('python3 -B {params.s} > {output}')\n",
    "run.smk": "rule a:\n output: 'out'\n run:\n  shell('" + CALL + " > {output}')\n",
}


def write(project, files):
    for name, text in files.items():
        project.write(name, text)
        if text.startswith("#!"):
            (project / name).chmod(0o755)


def reasons(project, *arguments):
    return [job["reason"] for job in project.json("run", "-n", *arguments)["jobs"]]


@pytest.mark.parametrize("file", FORMATS)
def test_an_imported_module_counts_in_every_format(project, file):
    if file.endswith(("Snakefile", ".smk")):
        pytest.importorskip("snakemake")
    write(project, SCALE | {file: FORMATS[file], "wrapper.sh": f"#!/bin/sh\n{CALL}\n"})
    if file == "scripts/job.py":
        project.env["PYTHONPATH"] = "scripts"
    project.run(file)
    project.write("scripts/unused.py", "changed")
    os.utime(project / "scripts/lib/base.py")
    assert reasons(project, file) == []
    project.write("scripts/lib/base.py", "FACTOR = 30\n")
    assert reasons(project, file) == ["scripts/lib/base.py changed"]


def test_edits_reverts_moves_and_deletions(project):
    write(project, SCALE)
    project.workflow(RULE)
    project.run()
    project.write("scripts/lib/base.py", "FACTOR = 30\n")
    project.run()
    assert project.read("out") == "30\n"
    shutil.copytree(project.path, moved := project.path.with_name("moved"))
    project.path = moved
    assert "Nothing to do" in project.run().text
    (project / "scripts/scale.py").unlink()
    assert "Nothing to do" in project.run().text
    project.write("scripts/scale.py", "print(4)\n")
    assert reasons(project) == ["scripts/scale.py changed"]


CASES = {  # a command, and the file whose edit must count
    "awk -f sum.awk /dev/null": "sum.awk",
    "true && cat --number 'my settings'": "my settings",
    "/bin/true --config=conf/a.yaml": "conf/a.yaml",
    "cat conf/{wildcards.n}.yaml": "conf/7.yaml",
    "cat < table": "table",
    "cd s{wildcards.n} && cat reads": "s7/reads",
    "for f in looped.tsv; do cat $f; done": "looped.tsv",
    "cp -t bin copied.tsv": "copied.tsv",
    "cd tools; timeout -s KILL 9 ./run": "tools/common.sh",
    "PATH=bin:$PATH; helper": "bin/helper",
    "D=sourced; echo $(bash $D/a.sh)": "sourced/a.sh",
    "bash -c 'python3 -m pkg'": "pkg/core.py",
    "python3 - <<'END'\nimport inline\nEND": "inline.py",
    "python3 {input}": "beside.py",
    "python3 added.py": "extra/far.py",
    "true || Rscript plot.R": "R/theme.R",
}


def test_the_ways_in_which_a_command_names_a_file(project):
    run = '#!/bin/sh\n. "$(dirname "$0")/common.sh"\n'
    write(project, dict.fromkeys(CASES.values(), "#!/bin/sh\n") | {"tools/run": run})
    write(project, {"pkg/__main__.py": "from . import core", "declared.py": "import beside"})
    project.write("added.py", "import sys\nsys.path.insert(0, 'extra')\nimport far\n")
    project.write("plot.R", 'source(file.path("R", "theme.R"), encoding = "UTF-8")\n')
    project.workflow(f"""
        for n, command in enumerate({list(CASES)!r}):
            wf.rule(f"r{{n}}", input="declared.py" if "{{input}}" in command else [],
                    output=f"{{{{n}}}}.r{{n}}", shell="touch {{output}}\\n" + command)
            wf.target(f"7.r{{n}}")
    """)
    project.run()
    assert reasons(project) == []
    write(project, dict.fromkeys(CASES.values(), "#!/bin/sh\n# edited\n"))
    assert sorted(reasons(project)) == sorted(f"{path} changed" for path in CASES.values())


@pytest.mark.parametrize(
    "command, pattern",
    [
        ("cat data/*/x?.txt", "data/*/x?.txt"),
        ("cd data/{wildcards.n}; for f in x*; do cat $f; done", "data/7/x*"),
        ("cat $(ls data/7/*[0-9].txt)", "data/7/*[0-9].txt"),
        ("sh -c 'cat data/7/x*'", "data/7/x*"),
    ],
)
def test_a_pattern_counts_by_the_files_that_it_matches(project, command, pattern):
    write(project, {"data/7/x1.txt": "1", "data/7/x2.txt": "2"})
    project.workflow(f"wf.rule('a', output='{{n}}.sum', shell={f'({command}) > {{output}}'!r})")
    changes = [
        (lambda: project.write("data/7/x1.txt", "one"), "one2"),
        (lambda: project.write("data/7/x3.txt", "3"), "one23"),
        ((project / "data/7/x2.txt").unlink, "one3"),
    ]
    project.run("7.sum")
    for change, result in changes:
        change()
        assert reasons(project, "7.sum") == [f"{pattern} changed"]
        project.run("7.sum")
        assert project.read("7.sum") == result
    write(project, {"data/7/y.csv": "", "data/7/.x4.txt": "", "data/7/x.log": ""})
    assert reasons(project, "7.sum") == []
    shutil.rmtree(project / "data")
    assert reasons(project, "7.sum") == []


def test_a_pattern_leaves_out_what_jobs_write_in_any_run(project):
    write(project, {"mine.txt": "a\nb\n", ".hidden": "1", "other.csv": ""})
    project.workflow("""
        wf.job("all", output="all.txt",
               shell="split -l 1 mine.txt part$RANDOM; cat *.txt part* | grep '.*' > all.txt")
        wf.job("find", output="found", shell="find . -name '*.csv' > found")
        wf.job("later", input="all.txt", output="later.txt", shell="date +%N > {output}")
    """)
    project.run()
    write(project, {".hidden": "2", "other.csv": "2"})
    assert reasons(project) == reasons(project, "all") == []
    assert "up to date" in project.jobyard("why", "all").stdout
    assert len(project.history()) == 3


def test_a_large_package_counts_whole_and_is_stored_small(project):
    write(project, {f"m{n}.py": f"import m{n + 1}" for n in range(40)} | {"m40.py": ""})
    project.workflow("wf.job('a', shell='python3 -B m0.py')")
    project.run()
    project.write("m40.py", "X = 1")
    assert reasons(project) == ["something that m0.py imports changed"]


def test_only_code_counts_for_a_list(project):
    write(project, {"list.txt": "cat data\nsh step.sh data\n", "data": "1", "step.sh": "cat data"})
    project.run("list.txt")
    project.write("data", "2")
    assert reasons(project, "list.txt") == []


WRITER = "import sys, time\nopen(sys.argv[1], sys.argv[2]).write(str(time.time()))\n"


@pytest.mark.parametrize("is_there", [False, True])
def test_files_that_jobs_write_cause_no_endless_reruns(project, is_there):
    project.write("note.py", WRITER)
    for name in ("notes", "state.json", "seen") if is_there else ():
        project.write(name, "old")
    project.workflow("""
        wf.rule("a", output="{n}.a", shell='''
            python3 note.py notes a; python3 note.py state.json w; python3 note.py run.log a
            cat seen > {output} || true; date +%N | tee marker; cat marker; echo >> count''')
        wf.rule("b", input="{n}.a", output="{n}.b", shell="date +%N >> seen; touch {output}")
    """)
    project.run("1.b", "-j1")
    project.run("1.b", "2.b", "-j1")
    assert "Nothing to do" in project.run("1.b", "2.b").text
    assert len(project.lines("count")) == 2 + is_there  # one that was there may have been edited


def test_configuration_that_is_edited_under_a_job_still_counts(project):
    project.write("settings", "1")
    wait = "touch began; until [ -e go ]; do sleep 0.02; done"
    project.workflow(f"wf.job('a', output='out', shell='cat settings > out; {wait}')")
    run = project.start()
    until((project / "began").exists)
    project.write("settings", "22")
    project.write("go")
    run.finish()
    assert project.read("out") == "22"
    project.write("settings", "3")
    assert reasons(project) == ["settings changed"]


def test_a_named_file_that_is_edited_and_put_back_under_a_job(project):
    project.write("settings", "1")
    gate = "touch {0}; until [ -e {0}.go ]; do sleep 0.02; done".format
    command = f"{gate('began')}; cat settings > out; {gate('read')}"
    project.workflow(f"wf.job('a', output='out', shell='{command}')")
    run = project.start()
    for moment, text in ("began", "22"), ("read", "1"):
        until((project / moment).exists)
        project.write("settings", text)
        project.write(f"{moment}.go")
    run.finish()
    assert project.read("out") == "1"


def test_a_script_that_is_edited_after_its_job_but_within_the_run(project):
    project.write("a.sh", "echo 1")
    project.workflow("""
        wf.job("a", output="a", shell="sh a.sh > a")
        wf.job("b", input="a", output="b",
               shell="touch began; until [ -e go ]; do sleep 0.02; done; cp a b")
    """)
    run = project.start()
    until((project / "began").exists)
    project.write("a.sh", "echo 22")
    project.write("go")
    run.finish()
    assert project.read("b") == "22\n"


def test_a_function_depends_on_what_it_imports_and_not_on_all_of_a_helpers_module(project):
    helpers = "def used():\n    from late import deep\n    return deep.X\ndef other(): return {}\n"
    write(project, {"helpers.py": helpers.format(1), "late/deep.py": "X = 'a'", "own.py": ""})
    project.workflow("""
        import helpers

        @wf.rule("a", output="out")
        def a(job):
            import own
            job.output[0].write_text(helpers.used())
    """)
    project.run()
    project.write("helpers.py", helpers.format(22))
    assert reasons(project) == []
    project.write("late/deep.py", "X = 'newer'")
    project.run()
    assert project.read("out") == "newer"
    project.write("own.py", "Y = 1")
    assert reasons(project) == ["own.py changed"]


def test_a_queued_function_is_recorded_with_the_module_that_it_ran(project):
    project.write("own.py", "X = 'old'")
    project.workflow("""
        import own
        wf.job("first", output="first",
               shell="touch began first; until [ -e go ]; do sleep 0.02; done")

        @wf.job("use", input="first", output="out")
        def use(job):
            from own import X
            job.output[0].write_text(X)
    """)
    run = project.start("out")
    until((project / "began").exists)
    project.write("own.py", "X = 'newer'")
    project.write("go")
    run.finish()
    project.run("out")
    assert project.read("out") == "newer"


@pytest.mark.parametrize("words", ["['sh', SCRIPT]", "COMMAND", "['sh', job.params.script]"])
def test_a_function_may_name_its_script_through_a_constant_or_a_parameter(project, words):
    params = {"script": "tools/a.sh"} if "params" in words else {}
    project.write("tools/a.sh", "true")
    project.workflow(f"""
        import pathlib, subprocess
        SCRIPT, COMMAND = pathlib.Path("tools", "a.sh"), ["sh", "tools/a.sh"]
        @wf.job("a", params={params})
        def a(job):
            subprocess.run({words}, check=True)
    """)
    project.run()
    assert reasons(project) == []
    project.write("tools/a.sh", "echo edited")
    assert reasons(project) == ["tools/a.sh changed"]


@pytest.fixture
def environment(project, tmp_path):
    """A virtual environment on the PATH. Gives its `site-packages`."""
    folder = tmp_path / "env"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    project.env["PATH"] = f"{folder}/bin:{project.env['PATH']}"
    return next(folder.glob("lib/python*/site-packages"))


def test_an_editable_install_is_the_users_own_code(project, environment, tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/mine.py").write_text("X = 1")
    (environment / "mine.pth").write_text(f"{tmp_path}/src\n")
    project.write("a.py", "import mine")
    project.workflow("wf.job('a', shell='python -B a.py')")
    project.run()
    (tmp_path / "src/mine.py").write_text("X = 22")
    assert reasons(project) == [f"{tmp_path}/src/mine.py changed"]


def install(folder, version):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "aligner").write_text(f"#!/bin/sh\necho {version}\n")
    (folder / "aligner").chmod(0o755)


def test_a_changed_program_is_asked_about(project, tmp_path):
    project.env["PATH"] = f"{tmp_path}/a:{tmp_path}/b:{project.env['PATH']}"
    project.workflow("wf.rule('align', output='{n}.bam', shell='aligner > {output}')")
    install(tmp_path / "a", "1")
    project.run("1.bam")
    (tmp_path / "a").rename(tmp_path / "b")
    assert "Nothing to do" in project.run("1.bam").text
    install(tmp_path / "b", "2.0")
    assert "program aligner changed" in project.run("1.bam", "2.bam", expect=2).text
    assert not (project / "2.bam").exists()
    project.run("1.bam", "2.bam", "--keep")
    assert "Nothing to do" in project.run("1.bam", "2.bam").text
    assert (project.read("1.bam"), project.read("2.bam")) == ("1\n", "2.0\n")
    install(tmp_path / "b", "3.0.0")
    project.run("1.bam", "2.bam", "--remake")
    assert project.read("1.bam") == project.read("2.bam") == "3.0.0\n"
    shutil.rmtree(tmp_path / "b")
    assert "Nothing to do" in project.run("1.bam", "2.bam").text


@pytest.mark.parametrize("what", ["program tool", "package fit"])
def test_software_that_is_replaced_under_a_job_is_asked_about_and_not_cached(
    project, environment, what
):
    def install_version(version):
        shutil.rmtree(environment / f"fit-{3 - version}.dist-info", ignore_errors=True)
        if what == "package fit":
            (environment / f"fit-{version}.dist-info").mkdir()
            (environment / f"fit-{version}.dist-info/METADATA").write_text("")
        text = f"#!{environment.parents[2]}/bin/python\nimport fit\n"
        (tool := environment.parents[2] / "bin/tool").write_text(text + f"# {version}" * is_program)
        tool.chmod(0o755)

    is_program = what == "program tool"
    (environment / "fit.py").write_text("")
    install_version(1)
    wait = "touch began; until [ -e go ]; do sleep 0.02; done"
    project.workflow(f"wf.job('a', output='a', shell='{wait}; tool > a', cache=True)")
    run = project.start("--cache", "cache")
    until((project / "began").exists)
    install_version(2)
    project.write("go")
    assert f"{what} changed" in run.finish(expect=2)
    assert not list(project.path.glob("cache/entries/*/*"))
    install_version(1)
    assert f"{what} changed" in project.run(expect=2).text
    project.run("--keep")
    assert "Nothing to do" in project.run().text and len(project.history()) == 1


def test_an_upgraded_package_is_asked_about(project, environment):
    (environment / "fit.py").write_text("")
    (metadata := environment / "PyFit-1.0.dist-info").mkdir()
    (metadata / "RECORD").write_text("fit.py,,\n")
    (tool := environment.parents[2] / "bin/tool").write_text(
        f"#!{environment.parents[2]}/bin/python\nimport fit\n"
    )
    tool.chmod(0o755)
    project.workflow(f"""
        import sys; sys.path.append({str(environment)!r})
        wf.job("command", shell="tool")

        @wf.rule("function", output="out")
        def function(job):
            import fit
            job.output[0].touch()
    """)
    project.run()
    assert "Nothing to do" in project.run().text
    metadata.rename(environment / "PyFit-1.1.dist-info")
    asked = project.run("-n", "--json", expect=2).stdout
    assert asked.count("package fit changed") == 2


def test_the_operating_systems_programs_are_only_recorded():
    def having(program):
        return Fingerprint("", {}, {}, {}, programs={"sort": program})

    old = having("1 /usr/bin/sort")
    assert not having("2 /usr/bin/sort").programs_changed_since(old)
    assert having("2 /usr/local/bin/sort").programs_changed_since(old)
    assert old.programs_changed_since(having("2 /opt/env/bin/sort"))  # as with no `conda activate`


def test_a_run_with_nothing_to_do_opens_no_script(project):
    write(project, SCALE)
    watch = "import sys; sys.addaudithook(lambda e, a: e == 'open' and print('open', a[0]))\n"
    project.workflow(watch.replace("a[0])", "a[0], file=sys.stderr)") + RULE)
    assert "open scripts/lib/base.py" in project.run().text
    until(lambda: "open scripts/" not in project.run().text)  # once the stamps have settled


@pytest.mark.parametrize(
    "rule",
    [
        "shell='id -U data/L1.fq,data/L2.fq || touch out'",
        "shell='cat data/L[12].fq >out'",
        "shell='cat data/L[1-3].fq >out'",
        "shell='cat data/L{1,2}.fq >out'",
        "shell='id @data/L2.fq || touch out'",
        "shell='cat \"$READS\" >out', env={'READS': 'data/L2.fq'}",
        "params={'reads': ['data/L2.fq']})(lambda job: job.output[0].touch()",
    ],
)
def test_a_file_counts_however_it_is_named(project, rule):
    write(project, {"data/L1.fq": "1", "data/L2.fq": "2", "data/L4.fq": "4"})
    project.workflow(f"wf.job('a', output='out', {rule})")
    project.run()
    project.write("data/L4.fq", "other")
    assert reasons(project) == []
    project.write("data/L2.fq", "other")
    (reason,) = reasons(project)
    assert reason.startswith("data/L") and reason.endswith(" changed")
