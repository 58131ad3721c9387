"""What a sweep must show on every site. A subclass gives the fixture `site`."""

import json

SCRIPT = """#!/bin/sh
#SBATCH --time=1
echo "$(cat greeting) from $JOBYARD_NODE, as $ResourceName $SampleNumber" | tee said
ls "${TMPDIR:-/tmp}/." >/dev/null
"""


def sweep(project, *arguments, expect=0):
    return json.loads(project.jobyard("exercise", "--json", *arguments, expect=expect).stdout)


def statuses(report):
    return {(cell["resource"], cell["test"]): cell["status"] for cell in report["results"]}


def troubles(report):
    return {key: status for key, status in statuses(report).items() if status != "pass"}


def standings(project):
    return {one["node"]: one["standing"] for one in project.json("nodes")["nodes"]}


class Sweeps:
    faulty = ()  # a resource and its node
    resources = ()

    def test_names_exactly_the_faulty_resource(self, project, site):
        resource, node = self.faulty
        project.write("mine/own/run.sh", SCRIPT)
        project.write("mine/own/greeting", "hello")
        fault = f'preamble=test "$JOBYARD_NODE" != {node} || export TMPDIR=/nonexistent'
        tests = "cpu,memory,scratch,shared,transfer,clock,software", "own", "-t", "mine"
        report = sweep(project, *tests, *site, "-o", fault, expect=1)
        assert {cell["resource"] for cell in report["results"]} == set(self.resources)
        assert len(report["results"]) == 8 * len(self.resources)
        assert troubles(report) == {(resource, "scratch"): "fail", (resource, "own"): "fail"}
        assert standings(project) == {node: "suspect"}
        folder = project / "working" / report["sweep"]
        for cell in (cell for cell in report["results"] if cell["test"] == "own"):
            said = f"hello from {cell['samples'][0]['node']}, as {cell['resource']} 0"
            assert said in cell["output"]
            assert said in (folder / f"own/results/{cell['resource']}/sample_000/said").read_text()
        jobs = project.json("status", "-C", folder)["jobs"]
        assert len({job["native_id"] for job in jobs}) == 2 * len(self.resources)

    def check_drained(self, project, site, resource):
        report = sweep(project, "software", *site, "--max-idle", "60s", expect=1)
        assert troubles(report) == {(resource, "software"): "unreached"}
        assert len(report["results"]) > 1 and not standings(project)
