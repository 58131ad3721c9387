"""`Executor` on a real Slurm, and its network file system."""

import pytest
from support.scripts import GRID_SEARCH, ExecutorRuns, run_script

pytestmark = pytest.mark.sharedfs


def on_slurm(**options):
    return {"on": "slurm", "site_options": {"listen": "127.0.0.1", **options}}


class TestRuns(ExecutorRuns):
    @pytest.fixture(params=["off", pytest.param(1, id="pilot")])
    def options(self, request):
        return on_slurm(pilots=request.param, pilot_cores=2)


def test_short_calls_go_to_pilots_unasked(project):
    script = """
        with Executor(**SITE) as pool:
            print(len(set(pool.map(lambda _: os.environ["SLURM_JOB_ID"], range(300)))))
    """
    assert int(*run_script(project, script, on_slurm())) <= 30


def test_a_grid_search(project):
    assert run_script(project, GRID_SEARCH, on_slurm()) == ["True"]
    assert [bool(job["native_id"]) for job in project.jobs().values()] == [True] * 4
