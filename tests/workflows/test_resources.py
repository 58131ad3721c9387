"""Measured memory on this machine, and `--set-resources`."""

import subprocess
import sys

import pytest

HOG = """
    import sys
    hog = f"{sys.executable} -c 'import time; x = b\\"x\\" * (150 << 20); time.sleep(0.2)'"
"""


def test_measured_memory_keeps_large_jobs_apart_in_a_later_run(project):
    project.workflow(
        HOG
        + """
    shell = f"mkdir busy || touch crowded; {hog}; rmdir busy || true; "
    wf.rule("big", output="{n}.out", shell=shell + "echo {memory_mb} $JOBYARD_MEMORY_MB > {output}")
    """
    )
    flags = "-j4", "--memory=300M", "--enforce-memory"
    project.run("0.out", *flags)
    assert "estimated from 1 job of its rule" in project.jobyard("why", "1.out").stdout
    project.run("1.out", "2.out", "3.out", *flags)
    assert not (project / "crowded").exists()
    assert project.read("3.out") == "0 0\n"
    assert 150 << 20 < project.history("3.out")[0]["memory"] <= 300 << 20
    assert "estimated from" in project.json("why", "3.out")["jobs"][0]["resources"]["memory"]


@pytest.mark.parametrize("memory", ["'1G'", "lambda job: '1G'"])
def test_the_command_line_replaces_a_rules_amounts(project, memory):
    project.workflow(f"""
        wf.job("a", output="a", shell="echo {{cores}} {{memory_mb}} > a", memory={memory},
               time="1h", resources={{"db": 5}})
    """)
    flags = [f"--set-resources=a:{one}" for one in ("memory=50M", "cores=2", "db=0")]
    assert "echo 2 50 > a" in project.run("-nj2", *flags).stdout
    project.run("-j2", *flags)
    assert project.read("a") == "2 50\n"
    why = project.jobyard("why", "a").stdout
    assert "memory: 50M, from --set-resources" in why and "time: 1h, as declared" in why
    assert "Nothing to do" in project.run("--resource=db=5").text


def test_python_can_replace_them_too(project):
    project.workflow("""
        wf.job("a", output="a", shell="echo {memory_mb} > a")
        if __name__ == "__main__":
            wf.run(set_resources={"a": {"memory": "70M", "time": "1:30:00"}})
    """)
    subprocess.run([sys.executable, "workflow.py"], cwd=project.path, env=project.env, check=True)
    assert project.read("a") == "70\n"


def test_a_snakefiles_command_sees_them_beside_its_profiles(project):
    project.write("profiles/default/config.yaml", "set-resources:\n  a:\n    x: 7\n    y: 1\n")
    project.write(
        "Snakefile",
        'rule a:\n  output: "a"\n  resources: mem="1G"\n'
        '  shell: "echo {threads} {resources.mem_mb} {resources.x} {resources.y} > a"\n',
    )
    project.run("-j2", *(f"--set-resources=a:{one}" for one in ("memory=50MB", "cores=2", "y=8")))
    assert project.read("a") == "2 50 7 8\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("memory=1G", "is not RULE:KEY=VALUE"),
        ("aling:memory=1G", "Did you mean 'align'"),
        ("align:mem=1G", "Did you mean 'memory'"),
        ("align:memory=500", "Give a unit"),
        ("align:tasks=2", "cannot be shared evenly"),
        ("align:licence=1", "--resource licence=N"),
    ],
)
def test_a_mistake_is_refused(project, text, message):
    project.workflow("wf.job('align', shell='touch ran')")
    assert message in project.run("--set-resources", text, expect=2).stderr
    assert not (project / "ran").exists()
