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


def test_a_script_is_warned_before_its_walltime_and_starts_again(project):
    project.write(
        "job.sh",
        "#!/bin/sh\n#OAR -l walltime=0:05 --checkpoint 298 -t idempotent\necho $OAR_JOB_ID >>ids\n"
        "trap 'touch saved; kill $!; exit 99' USR2; [ -e saved ] || { sleep 100 & wait; }\n",
    )
    project.run("job.sh", *on("oar", poll=2), seconds=PATIENCE)
    assert len(set(project.lines("ids"))) == 2
