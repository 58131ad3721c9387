import pytest
from support.endings import GATED, column, outcomes
from support.project import until

COUNTING = """
    wf.job("count", output="out", checkpoint={{"exit_code": 9}}, shell='''
        echo {word} >> {{checkpoint}}/steps
        [ $(wc -l < {{checkpoint}}/steps) = 3 ] || exit {code}
        cp {{checkpoint}}/steps out''')
"""


def test_the_exit_code_starts_a_job_again_with_its_folder(project):
    project.workflow(COUNTING.format(word="step", code=9))
    project.run()
    assert project.lines("out") == ["step"] * 3
    attempts = project.history()
    assert column(attempts, "state", "wasted") == [("waiting", 0), ("waiting", 0), ("done", 0)]
    assert not list((project / ".jobyard/checkpoints").iterdir())


def test_the_folder_outlives_a_failed_run_but_not_a_change_of_the_job(project):
    project.workflow(COUNTING.format(word="old", code=1))
    project.run(expect=1)
    project.workflow(COUNTING.format(word="new", code=1))
    project.run("--retries=1", expect=1)
    project.run()
    assert project.lines("out") == ["new"] * 3


def test_a_shell_and_a_function_are_warned_before_their_time_is_up(project):
    project.workflow("""
        import signal, sys, time

        wf.job("shell", output="a", time="10s", checkpoint=True, shell='''
            if [ -e {checkpoint}/state ]; then exec cp {checkpoint}/state a; fi
            trap 'echo saved > $JOBYARD_CHECKPOINT/state; exit 85' USR1
            sleep 600''')

        @wf.job("function", output="b", time="10s", checkpoint={"signal": "USR2", "before": "5s"})
        def function(job):
            state = job.checkpoint / "state"
            if not state.exists():
                signal.signal(signal.SIGUSR2, lambda *_: (state.write_text("saved"), sys.exit(85)))
                time.sleep(600)
            job.output[0].write_text(state.read_text())
    """)
    project.run("-j2")
    assert project.lines("a") == project.lines("b") == ["saved"]
    for job in "shell", "function":
        saved, finished = project.history(job)
        assert (saved["exit_code"], saved["wasted"], finished["time"]) == (85, 0, 10)
        assert saved["committed"] >= 5


def test_a_job_may_save_when_it_is_held(project):
    project.workflow(f"""
        wf.job("saver", shell='''
            [ ! -e {{checkpoint}}/state ] || exit 0
            trap 'touch {{checkpoint}}/state; exit 85' TERM
            {GATED}''')
    """)
    run = project.start()
    until(lambda: project.lines("started"))
    project.jobyard("hold", "saver")
    run.finish(expect=1)
    project.jobyard("release", "saver")
    project.run()
    assert outcomes(project) == {"saver": ("done", 2)}
    assert column(project.history(), "wasted") == [0, 0]


def test_time_after_the_last_checkpoint_is_wasted(project):
    project.workflow("""
        wf.job("crash", cores=2, shell="sleep 0.5; echo > {checkpoint}/state; sleep 0.5; false")
    """)
    project.run("-j2", expect=1)
    [attempt] = project.history()
    assert attempt["committed"] > 0.4 and attempt["wasted"] > 0.4
    assert abs(attempt["committed"] + attempt["wasted"] - attempt["wall"]) < 0.01
    assert abs(attempt["wasted_core_seconds"] - 2 * attempt["wasted"]) < 0.01


def test_a_job_that_dies_of_its_warning_has_run_out_of_time(project):
    project.workflow("""
        wf.job("deaf", time="1s", shell="[ {attempt} = 2 ] || sleep 600; ls {checkpoint}")
    """)
    project.run()
    assert column(project.history(), "cause", "time") == [("out_of_time", 1), ("success", 2)]


@pytest.mark.parametrize("keywords", ['output=name + "/out"', 'output="out", params={"n": name}'])
def test_each_configuration_keeps_its_own_folder(project, keywords):
    project.workflow(f"""
        name = wf.config["name"]
        wf.job("train", {keywords}, shell='''
            echo step >> {{checkpoint}}/steps; test -e go
            wc -l < {{checkpoint}}/steps | tee {{output}} >> counts''')
    """)
    project.run("--set", "name=A", expect=1)
    project.write("go")
    project.run("--set", "name=B")
    project.run("--set", "name=A")
    assert project.read("counts").split() == ["1", "2"]
    assert not list((project / ".jobyard/checkpoints").iterdir())
