"""Snakemake's profiles and options, as far as no real scheduler is needed."""

import json
import os
import stat

import pytest
from support.programs import need
from support.snakefiles import forked

BUSY = """
rule all:
    input: expand("{i}.out", i=range(4))
rule work:
    output: "{i}.out"
    resources: queue=lambda w: f"q {w.i}"
    shell: "touch {output}.busy; sleep 0.3; echo *.busy | wc -w > {output}; rm {output}.busy"
"""
SLURM = """
executor: slurm
jobs: unlimited
printshellcmds: true
slurm-logdir: logs
slurm-qos: high
max-jobs-per-second: 5
default-resources:
  slurm_partition: compute
  runtime: 2h
"""


def run(project, *arguments, expect=0):
    reply = forked("jobyard", project.path, "run", *arguments, env=project.env)
    assert reply.status == expect, reply.text
    return reply.text


def program(project, name, text):
    project.write(name, f"#!/bin/sh\n{text}\n")
    os.chmod(project / name, stat.S_IRWXU)


def test_an_executor_names_the_site_without_its_plugin_unless_the_user_names_one(project):
    project.write("profiles/default/config.yaml", SLURM)
    project.write(
        "Snakefile", 'rule a:\n output: "a"\n threads: 999\n shell: "echo {threads} >a"\n'
    )
    said = run(project, "-n", "-o", "gpu_type=big")
    assert "echo 999 >a" in said
    assert "--printshellcmds (" in said and "--slurm-logdir (see `jobyard logs`)" in said
    assert "--slurm-qos" not in said and "timespan" not in said
    run(project, "--on", "local", "--cores=2")
    assert project.read("a") == "2\n"


def test_jobs_limits_a_run_that_has_more_cores(project):
    project.write("Snakefile", BUSY)
    run(project, "--cores=4", "--snakemake=--jobs 1")
    assert {project.read(f"{i}.out") for i in range(4)} == {"1\n"}


def test_a_cluster_generic_profile_uses_its_own_commands(project):
    project.write("Snakefile", BUSY.replace("sleep 0.3", "echo $FROM >>from"))
    project.write(
        "p/config.yaml",
        """
        executor: cluster-generic
        cluster-generic-submit-cmd: ./submit {rule} {resources.queue:q} {threads} {resources.mem_mb}
        cluster-generic-status-cmd: status
        cluster-generic-cancel-cmd: kill
        jobscript: job.sh
        jobs: 2
        seconds-between-status-checks: 1
        set-resources: {work: {mem_mb: 1234}}
        set-threads: {work: 3}
        """,
    )
    project.write("p/job.sh", "#!/bin/sh\n# properties = {properties}\nFROM=script {exec_job}\n")
    program(
        project,
        "submit",
        """echo "$1|$2|$3|$4|$(sed -n 's/^# properties = //p' "$5")" >>submitted
        ("$5"; touch ended.$$) >/dev/null 2>&1 & echo "job $$"; echo more""",
    )
    program(project, "p/status", '[ -e "ended.${1#job }" ] && echo success || echo running')
    run(project, "--snakemake=--profile p")
    submitted = sorted(line.split("|") for line in project.lines("submitted"))
    assert [one[:4] for one in submitted] == [["work", f"q {i}", "3", "1234"] for i in range(4)]
    assert json.loads(submitted[2][4])["wildcards"] == {"i": "2"}
    assert project.lines("from") == ["script"] * 4


def test_keep_incomplete_leaves_outputs_that_neither_runner_takes_for_results(project):
    project.write("Snakefile", 'rule a:\n output: "a"\n shell: "echo half >a; cat more >>a"\n')
    run(project, "--snakemake=--keep-incomplete --retries 1", expect=1)
    assert [path.name for path in project.path.glob("a*")] == ["a"]
    assert "Incomplete" in forked("snakemake", project.path, "-n").text
    project.write("more", "whole\n")
    run(project)
    assert project.lines("a") == ["half", "whole"]
    assert "Nothing to be done" in forked("snakemake", project.path, "-n").text


def test_batches_make_up_the_whole(project):
    project.write("Snakefile", BUSY.replace("sleep 0.3", ":"))
    run(project, "--snakemake=--batch all=1/2")
    assert sorted(path.name for path in project.path.glob("*.out")) == ["0.out", "1.out"]
    run(project, "--snakemake=--batch all=2/2")
    assert len(list(project.path.glob("*.out"))) == 4


def test_a_prioritized_target_is_made_first(project):
    project.write("Snakefile", BUSY.replace("sleep 0.3", "echo {wildcards.i} >>order"))
    run(project, "--cores=1", "--snakemake=--prioritize 2.out")
    assert project.lines("order")[0] == "2"


GENERIC = "-e cluster-generic --cluster-generic-submit-cmd"


@pytest.mark.parametrize(
    "options, message",
    [
        ("--executor lsf", "cannot honour Snakemake's --executor lsf"),
        ("--batch all=3/2", "Snakemake refuses its options"),
        ("--config 1=2", "Snakemake refuses --config"),
        ("--profile absent", "no profile.yaml"),
        ("-e slurm --default-resources mpi=srun", "Snakefile:4: an MPI job needs either tasks"),
        ("-e slurm --default-resources slurm_extra=--array=1", "extra cannot hold '--array=1'"),
        ("-e cluster-generic", "needs cluster-generic-submit-cmd"),
        (f"{GENERIC} mine", "Add cluster-generic-status-cmd"),
        (f"{GENERIC} 'sbatch -p {{resources.typo}}'", "typo"),
    ],
)
def test_bad_options_are_refused_by_a_dry_run(project, options, message):
    project.write("Snakefile", BUSY)
    said = run(project, "-n", f"--snakemake={options}", expect=2)
    assert message in said and "JOBYARD_TRACEBACK" not in said, said


VALUES = """
    batch all=1/2; config key=1; configfile c.yaml; consider_ancient work=x; cores 2; directory d;
    default_resources a=1; default_storage_provider fs; envvars HOME; executor local; forcerun work;
    group_components g=2; groups work=g; jobscript c.yaml; max_jobs_per_timespan 1/1m; quiet all;
    omit_from all; prioritize 1.out; resources a=1; set_resources work:a=1; set_scatter s=2;
    set_threads work=2; until work; allowed_rules all work; profile none; workflow_profile none;
    snakefile Snakefile; wait_for_free_local_storage 1m; max_checksum_file_size 1MB;
    wrapper_prefix file:w; set_resource_scopes a=local; deploy_sources a b; target_jobs work:i=1
"""


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_every_option_runs_or_is_refused_in_plain_words(tmp_path):
    from jobyard.formats.snakemake.engine.arguments import flags_of, parse_arguments

    need("conda")
    parser, faults = parse_arguments([])[0], {}
    values = dict(one.strip().split(" ", 1) for one in VALUES.split(";"))
    for action in parser._actions[2:]:
        (folder := tmp_path / action.dest).mkdir()
        (folder / "Snakefile").write_text(BUSY.replace("sleep 0.3", ":"))
        (folder / "c.yaml").write_text("a: 1")
        usual = sorted(map(str, action.choices or ["2"]))[0]
        value = "" if action.nargs == 0 else values.get(action.dest, usual)
        option = f"{(flag := flags_of(parser)[action.dest])} {value}"
        reply = forked("jobyard", str(folder), "run", f"--snakemake={option}")
        is_refused = reply.status == 2 and (flag in reply.text or "refuses its" in reply.text)
        if not (is_refused or "Ran " in reply.text) or "traceback" in reply.text.lower():
            faults[option] = reply.text
    assert not faults, "\n".join(f"{option}: {text}" for option, text in faults.items())
