"""Which nodes a sweep chooses, and what it concludes."""

import re
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import pytest

from jobyard.backends import htcondor_submit
from jobyard.backends.base import Node, Refused, Submission
from jobyard.backends.slurm_listing import read_sinfo
from jobyard.exercise import history, sampling
from jobyard.exercise.records import Cell, Sample, Status, SweepResult
from jobyard.model.resources import Pin, Resources

ATTRIBUTE = "GLIDEIN_ResourceName"
HOSTILE = "../../x", 'a" || true || "', "$(DOLLAR)\nqueue 9", "..", "", "a,b", "a_b", "é" * 500


def test_samples_are_rounded_up_exactly_and_go_round_all_usable_machines():
    nodes = [Node(f"m{n}", "", n < 98, attributes=((ATTRIBUTE, "big"),)) for n in range(100)]
    resources = sampling.resources_of([*nodes, Node("lone", "", True)], "", ATTRIBUTE)
    tested = {}
    for moment in range(1, 15):
        targets = sampling.choose(resources, ATTRIBUTE, Fraction("0.07"), tested)
        assert [target.resource for target in targets] == ["big"] * 7 + ["lone"]
        tested |= {target.node: moment for target in targets}
    assert len(tested) == 99 and "m99" not in tested
    urgent = max(tested, key=lambda node: (node != "lone", tested[node]))
    assert (
        sampling.choose(resources, ATTRIBUTE, Fraction("0.01"), tested, {urgent})[0].node == urgent
    )


def test_a_resources_name_cannot_escape_a_path_or_an_expression():
    safe = set(map(sampling.safe_name, HOSTILE))
    assert len(safe) == len(HOSTILE)
    assert all(re.fullmatch(r"[\w-][\w.-]{0,120}", name, re.ASCII) for name in safe)

    def description(pin):
        options = htcondor_submit.HTCondorOptions()
        submission = Submission("t", "n", "", 1, Resources(pin=pin), options, "/f", "/f/s")
        return htcondor_submit.description(submission, False, ())

    for name in HOSTILE[1:3]:
        assert description(Pin("m", (ATTRIBUTE, name))) == description(Pin("m"))
        with pytest.raises(Refused):
            description(Pin(name))


def test_only_a_node_that_is_far_slower_is_named(tmp_path):
    times = {"cpu": (10, 11, 25, 40), "clock": (0.01, 0.01, 0.01, 0.9)}
    cells = [
        Cell.of(
            "site", test, [Sample(n, f"m{n}", Status.PASS, seconds=s) for n, s in enumerate(all)]
        )
        for test, all in times.items()
    ]
    report = history.report_on(SweepResult("now", "slurm", 0, 0, cells, []), str(tmp_path))
    assert [(one.node, one.test, one.typical) for one in report.slow] == [("m3", "cpu", 11)]


def test_the_benchmarks_simulation_reports_every_machine(project):
    simulator = Path(__file__).parents[2] / "bench/sweep_simulated.py"
    command = [sys.executable, simulator, "30"]
    printed = subprocess.check_output(command, cwd=project.path, env=project.env, text=True)
    assert printed.count("<testcase ") == 7 * 30


def test_a_slurm_node_outside_the_default_partition_is_swept_but_is_no_refuge():
    rows = "a|idle|8|100|gpu|gpu:2|x,y", "a|idle|8|100|main*|gpu:2|x,y", "b|drained|8|1|gpu||(null)"
    nodes = read_sinfo("\n".join(rows))
    assert [(node.name, node.on_request) for node in nodes] == [("a", False), ("b", True)]
    resources = sampling.resources_of(nodes, "Partition", "")
    assert {name: len(members) for name, members in resources.items()} == {"gpu": 2, "main": 1}
