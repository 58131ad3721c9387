import pytest

HOOKED = """
    wf.job("job", shell="echo job >> log; [ -e mended ]")
    wf.on_start("echo start $JOBYARD_WAITING >> log")
    wf.on_failure("echo failure $JOBYARD_FAILED >> log")

    @wf.on_success
    def success(counts):
        with open("log", "a") as log:
            print("success", counts["done"], file=log)
"""


def test_hooks_mark_the_start_and_the_end_of_a_run_that_has_work(project):
    project.workflow(HOOKED)
    project.write("jobyard.toml", "[hooks]\nsuccess = 'echo settings >> log'\n")
    project.run(expect=1)
    assert project.lines("log") == ["start 1", "job", "failure 1"]
    project.write("log")
    project.write("mended")
    project.run()
    project.run()
    assert project.lines("log") == ["start 1", "job", "success 1", "settings"]


@pytest.mark.parametrize(
    ("hook", "words"),
    [
        ("'exit 3'", "exit code 3"),
        ("'kill $$'", "killed by SIGTERM"),
        ("lambda: 1 / 0", "workflow.py:3"),
        ("lambda: exit(4)", "sys.exit(4)"),
    ],
)
def test_a_start_hook_that_fails_lets_no_job_start(project, hook, words):
    project.workflow(f"""
        wf.job("job", shell="echo job >> log")
        wf.on_start({hook})
        wf.on_failure("echo failure >> log")
    """)
    assert words in project.run(expect=1).stderr
    assert project.lines("log") == ["failure"]


def test_a_success_hook_that_fails_fails_the_run_but_no_job(project):
    project.workflow('wf.job("job", shell="true"); wf.on_success("false")')
    assert "success hook `false`" in project.run(expect=1).stderr
    assert project.states() == {"job": "done"}
