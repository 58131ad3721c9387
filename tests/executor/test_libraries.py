"""joblib, Dask and the example, with the real libraries."""

import pytest
from support.examples import EXAMPLES
from support.scripts import GRID_SEARCH, python, run_script, write_script


def test_a_grid_search_gives_what_it_gives_alone_and_is_found_again(project):
    write_script(project, GRID_SEARCH + "raise SystemError", {"max_workers": 1})
    for _ in range(2):
        assert python(project, expect=1).stdout == "True\n"
        assert len(project.history()) == 4


def test_joblib_and_dask_pass_on_values_and_exceptions(project):
    script = """
        import dask, joblib, jobyard.joblib

        def attempt(action):
            try:
                print(action())
            except ZeroDivisionError as error:
                print(repr(error))

        def invert(n):
            assert "JOBYARD_JOB" in os.environ
            return 1 / n

        with joblib.parallel_config(backend="jobyard"), Executor(2) as pool:
            for numbers in (1, 2, 4), (1, 0):
                attempt(lambda: sum(joblib.Parallel()(map(joblib.delayed(invert), numbers))))
                total = dask.delayed(sum)([dask.delayed(invert)(n) for n in numbers])
                attempt(lambda: dask.compute(total, scheduler=pool)[0])
    """
    assert (
        run_script(project, script) == ["1.75"] * 2 + ["ZeroDivisionError('division by zero')"] * 2
    )


@pytest.mark.soak
def test_the_example_of_a_sweep(project):
    project.write("sweep.py", text := (EXAMPLES / "sweep/sweep.py").read_text())
    lines = python(project, "sweep.py").stdout.splitlines()
    assert len(lines) == 10 and float(lines[-1].split()[2]) > 0.98
    project.write("sweep.py", text.replace("0.1, 1, 10", "0.1, 1, 10, 100"))
    assert python(project, "sweep.py").stdout.splitlines()[:9] == lines[:9]
    assert len(project.history()) == 10 + 4
