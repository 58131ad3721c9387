"""Snakemake's Slurm profiles at a strict centre, beside Snakemake's own Slurm plugin."""

import re
import shlex
import subprocess

import pytest
from support.project import until
from support.site_runs import PATIENCE, wrap

PROFILE = """
executor: slurm
jobs: 100
latency-wait: 30
max-jobs-per-second: 20
slurm-logdir: logs/slurm
slurm-qos: normal
default-resources:
  slurm_account: large
  slurm_partition: long
  runtime: 2h
  slurm_extra: "'--begin=now+1hour'"
set-resources:
  by_profile: {mem_mb: 100 * attempt + threads, slurm_partition: short, runtime: 5}
set-threads:
  by_profile: 2
"""
RULES = {
    "plain": "",
    "by_profile": "",
    "sized": "mem='1.5GB', runtime='90m', slurm_account='lab,tiny'",
    "per_cpu": "mem_mb_per_cpu=300, cpus_per_task=4",
    "by_wildcard": "slurm_partition=lambda w: w.where, runtime=10",
    "extra": "slurm_extra='--begin=now+1hour --nice=7 --mail-type=FAIL --mail-user=nobody'",
    "gpu": "gpu=2, slurm_partition='gpu'",
    "gres": "gres='gpu:1', slurm_partition='gpu'",
    "gpu_tasks": "gpu=2, tasks_per_gpu=2, cpus_per_gpu=2, slurm_partition='gpu'",
    "tasks": "tasks=3, mem_mb_per_cpu=100",
    "ranks": "mpi='srun', nodes=1, tasks_per_node=2, mem_mb=500",
    "wide": "mpi='srun', nodes=2, tasks=4, mem_mb_per_cpu=200, slurm_partition='scavenger,long'",
}
FIELDS = """Account QOS Partition TimeLimit NumNodes NumCPUs NumTasks CPUs/Task MinMemoryNode
    MinMemoryCPU ReqTRES Features ExcNodeList Nice MailUser MailType CpusPerTres NtasksPerTRES"""


def scheduler(*words):
    return subprocess.run(words, check=True, text=True, capture_output=True).stdout


def requests(project, run, name_field):
    """What Slurm has recorded of each waiting job of a run, by its rule, once all are there."""
    until(lambda: len(project.lines("ids")) == len(RULES) + 1 or run.poll() is not None, PATIENCE)
    run.kill()
    run.wait()
    ids, found = project.lines("ids"), {}
    project.write("ids")
    for one in ids:
        fields = dict(re.findall(r"(\S+?)=(\S*)", scheduler("scontrol", "show", "job", one)))
        fields["NumNodes"] = fields["NumNodes"].partition("-")[0]
        name = re.sub(r"^rule_|_wildcards|\.\w+$|-where", "", fields[name_field]).replace("-", "_")
        found[name] = {field: fields.get(field) for field in FIELDS.split()}
    if ids:
        scheduler("scancel", *ids)
    return found


def test_each_request_is_that_of_the_plugin(project):
    rules = {name: f"{name}.{{where}}" if "wildcard" in name else name for name in RULES}
    targets = sorted({path.format(where=w) for path in rules.values() for w in ("short", "long")})
    text = f"rule all:\n input: {targets}\n"
    for name, resources in RULES.items():
        text += f"rule {name}:\n output: {rules[name]!r}\n threads: 3\n"
        text += f" resources: {resources}\n" * bool(resources) + " shell: 'touch {output}'\n"
    project.write("Snakefile", text)
    project.write("profile/config.yaml", PROFILE)
    wrap(project, "sbatch", 'id=$(real "$@") && echo "$id" | tee -a "$here/ids"')

    def start(command):
        with open(project / "said", "a") as said:
            words = shlex.split(command)
            return subprocess.Popen(
                words, cwd=project.path, env=project.env, stdout=said, stderr=said
            )

    theirs = requests(project, start("snakemake --profile profile --scheduler greedy"), "Comment")
    assert len(theirs) == len(targets), project.read("said")
    assert all(any(one[field] for one in theirs.values()) for field in FIELDS.split())
    command = "jobyard run --pilots off -o poll=5m --snakemake='--profile profile --nolock'"
    assert requests(project, start(command), "JobName") == theirs, project.read("said")


def test_a_profile_runs_unchanged_and_jobs_holds_in_pilots(project):
    project.write(
        "profiles/default/config.yaml",
        """
        executor: slurm
        jobs: 2
        slurm-jobname-prefix: mine
        precommand: export BEFORE=yes
        slurm-exclude-failed-nodes: n1
        default-resources: {slurm_account: lab, slurm_partition: long, runtime: 2, mem_mb: 200}
        """,
    )
    project.write(
        "Snakefile",
        """
rule all:
    input: expand("{i}.out", i=range(6))
rule work:
    output: "{i}.out"
    shell: '''touch {wildcards.i}.busy; sleep 1; echo *.busy | wc -w > {output}
        echo $BEFORE $(squeue -h -j $SLURM_JOB_ID -o '%a %P %N %j') >> where
        rm {wildcards.i}.busy'''
""",
    )
    project.run(seconds=PATIENCE)
    assert max(int(project.read(f"{i}.out")) for i in range(6)) <= 2
    assert {line.partition(".")[0] for line in project.lines("where")} == {
        "yes lab long n2 mine_pilot"
    }


@pytest.mark.sharedfs
def test_a_profile_that_stages_files_to_the_node_runs_unchanged(project, tmp_path):
    project.write(
        "profiles/default/config.yaml",
        f"""
        executor: slurm
        jobs: unlimited
        default-storage-provider: fs
        local-storage-prefix: {tmp_path}/login
        remote-job-local-storage-prefix: {tmp_path}/node/$SLURM_JOB_ID
        shared-fs-usage: [persistence, software-deployment, sources, source-cache]
        default-resources: {{runtime: 5, mem_mb: 800, tmpdir: "'{tmp_path}/$SLURM_JOB_ID'"}}
        """,
    )
    project.write("a", "")
    project.write(
        "Snakefile",
        "rule b:\n input: 'a'\n output: 'b'\n"
        " shell: 'cat {input}; echo $SLURM_JOB_ID {input} $TMPDIR > {output}'\n",
    )
    project.run(seconds=PATIENCE)
    job, path, temporary = project.read("b").split()
    assert (path, temporary) == (f"{tmp_path}/node/{job}/fs/a", f"{tmp_path}/{job}")


def test_a_cluster_generic_profile_submits_groups_of_components(project):
    project.write(
        "profiles/default/config.yaml",
        """
        executor: cluster-generic
        cluster-generic-submit-cmd:
          mkdir -p logs/{rule} && sbatch -A large -p {resources.partition} -c {threads}
          --mem={resources.mem_mb} -J smk-{rule} -o logs/{rule}/%j.out
        default-resources: [partition=long, mem_mb=100]
        jobs: 10
        cores: 2
        groups: [work=together]
        group-components: [together=3]
        """,
    )
    project.write(
        "Snakefile",
        """
rule all:
    input: expand("{i}.out", i=range(4))
rule work:
    output: "{i}.out"
    shell: "squeue -h -j $SLURM_JOB_ID -o '%i %j %P %C %m' > {output}"
""",
    )
    project.run(seconds=PATIENCE)
    found = [project.read(f"{i}.out").strip().split(" ", 1) for i in range(4)]
    assert found[0] == found[1] == found[2] and found[3][0] != found[0][0]
    assert [found[0][1], found[3][1]] == ["smk-work long 2 200M", "smk-work long 1 100M"]


@pytest.mark.sharedfs
def test_a_log_that_a_node_has_just_written_is_shown(project):
    project.write(
        "Snakefile", "rule a:\n log: 'logs/a'\n shell: 'echo {config[x]} >{log}; false'\n"
    )
    site = "--snakemake=-e slurm", "--pilots=off"
    for cause in "the first cause", "another, which is longer":
        said = project.run(*site, f"--set=x={cause}", expect=1, seconds=PATIENCE).text
        assert f"end of logs/a:\n  | {cause}\n" in said
