"""A batch script on a real OAR."""

from support.site_runs import PATIENCE, on


def test_a_script_gets_its_own_request_and_oars_variables(project):
    project.write(
        "job.sh",
        "#!/bin/sh\n#OAR -l /core=2,walltime=0:05 --project lab -O %jobid%.out\n"
        'echo "$OAR_PROJECT_NAME $(wc -l <"$OAR_NODEFILE") $OAR_JOB_WALLTIME_SECONDS"\n',
    )
    project.run("job.sh", *on("oar", poll=2), seconds=PATIENCE)
    assert project.read(project.jobs()["job"]["native_id"] + ".out") == "lab 2 300\n"
