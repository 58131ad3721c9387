import json
import os
import subprocess

import pytest
from support.project import until
from support.sweeps import Sweeps, standings, statuses, sweep

SITES = "SiteA", "SiteB", "SiteC"


@pytest.fixture
def site():
    return "--on", "htcondor", "-o", "poll=2"


class TestSweeps(Sweeps):
    faulty, resources = ("SiteB", "siteb.test"), SITES

    @pytest.mark.exclusive
    def test_a_drained_machine_is_unreached(self, project, site):
        states = ["condor_status", "-af", "State"]
        query = "-constraint", 'Machine == "sitec.test"', "-af", "MyAddress"
        address = subprocess.check_output(["condor_status", *query], text=True).split()[0]
        subprocess.run(["condor_drain", address], check=True)
        try:
            until(lambda: b"Drained" in subprocess.check_output(states), pause=0.5)
            self.check_drained(project, site, "SiteC")
        finally:
            subprocess.run(["condor_drain", "-cancel", address], check=True)
            until(lambda: b"Drained" not in subprocess.check_output(states), pause=0.5)


def test_a_pool_exerciser_test_runs_as_it_is(project):
    project.write("tests/where/where.sh", '#!/bin/sh\ngrep ^GLIDEIN_Res "$_CONDOR_MACHINE_AD"\n')
    project.write(
        "tests/where/where.sub",
        "executable = where.sh\noutput = $(sample_dir)/where.out\nlog = where.log\n"
        'requirements = GLIDEIN_ResourceName != "SiteC"\nrequest_disk = 1MB\n'
        'periodic_remove = "$(ResourceName)" == "SiteC" && time() - EnteredCurrentStatus > 5\n'
        f'+Whose = "{project.path.parent.name}"\nshould_transfer_files = yes\nqueue\n',
    )
    pool = "-cm", os.environ["HTCONDOR_COLLECTOR"], "-o", "poll=2"
    assert all(name in project.jobyard("exercise", "-s", *pool).stdout for name in SITES)
    listed = sweep(project, "-s", *pool, "--by", "OpSys")["resources"]
    assert [(one["resource"], len(one["nodes"])) for one in listed] == [("LINUX", 3)]

    report = sweep(project, *pool, expect=1)
    assert list(statuses(report).values()) == ["pass", "pass", "unreached"]
    assert not standings(project)
    folder = project / "working" / report["sweep"]
    assert (folder / "resource_list.txt").read_text().split() == list(SITES)
    assert '"SiteB"' in (folder / "where/results/SiteB/sample_000/where.out").read_text()
    log = (folder / "shared_exerciser.log").read_text()
    assert all(f"    exerciser_info:where,{name},0\n" in log for name in SITES)
    assert (log.count("\n005 ("), log.count("\n009 (")) == (2, 1)
    assert "005 (" in (folder / "where/where.log").read_text()
    ours = ["condor_history", "-json", "-constraint", f'Whose == "{project.path.parent.name}"']
    until(lambda: subprocess.check_output(ours).count(b'"ClusterId"') >= 2, pause=0.5)
    for ad in json.loads(subprocess.check_output(ours)):
        marks = ad["EXERCISER_Job"], ad["EXERCISER_TestName"], ad["EXERCISER_SampleNum"]
        assert marks == (True, "where", 0)


def test_a_job_that_waits_is_kept_off_a_machine_that_is_then_excluded(project, site):
    project.workflow("wf.job('waits', shell='true')")
    run = project.start(*site, "--pilots", "off", "-o", "requirements=MY.Later")
    until((project / ".jobyard/state.db").exists)
    native_id = until(lambda: project.jobs().get("waits", {}).get("native_id"))
    project.jobyard("nodes", "exclude", "sitea.test", "siteb.test", *site[:2])
    avoided = ["condor_q", native_id, "-af", "JobyardAvoid"]
    until(lambda: b"sitea.test,siteb.test" in subprocess.check_output(avoided), pause=0.5)
    subprocess.run(["condor_qedit", native_id, "Later", "true"], check=True)
    run.finish()
    assert project.jobs()["waits"]["node"] == "sitec.test"
