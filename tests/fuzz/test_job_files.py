"""Batch scripts, and HTCondor's submit, DAG and rescue files."""

from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from support.fuzzing import answered_or_refused, fuzz, spoiled

from jobyard.formats.batch import request
from jobyard.formats.batch.header import BatchScript
from jobyard.formats.htcondor import reading, words
from jobyard.formats.htcondor.dag_file import read_dag
from jobyard.formats.load import load
from jobyard.model.job import Setting
from jobyard.model.records import Source

SCRIPTS = [
    """#!/bin/bash
#SBATCH -J name -N 2 --ntasks=4 -c2 --mem-per-cpu=1G --gres=gpu:a100:2 -t 1-2:30
#SBATCH --array=0-6:2%2 -o out/%A_%3a.%x --export=ALL,N=3 --chdir=sub -p "a b"
#DW jobdw capacity=10G type=scratch pool=fast
#DW stage_in source=in/%a destination=$DW_JOB_STRIPED/in type=directory
#DW stage_out type=list \\
#DW source=../pairs
srun true
""",
    """#SBATCH --mem 5 --gpus=2 --cpus-per-gpu=3 --error=%j.err
#BB create_persistent name=genome capacity=1T/node
#DW persistentdw name=genome
#DW swap 2
#SBATCH hetjob
#SBATCH --ntasks-per-node=2 --nodes=1-3
#BB_LUA capacity=5G
#BB destroy_persistent name=old hurry
true
""",
    """#OAR -l {a=1}/nodes=2/gpu=1/core=4+/core=1,walltime=1:30 -n name -O %jobid%.out
#OAR --array-param-file pairs -t besteffort -p "a='b'" -d sub
cat $OAR_NODEFILE
""",
]
SUBMITS = [
    """executable = program
arguments = "$(a) 'b c' $INT(Process,%03d) $Fnx(a) $CHOICE(Step,x,y) $SUBSTR(a,1,2)"
environment = "A=1 B='$ENV(UNSET:x)'"
output = out.$(Cluster).$(Process)
request_memory = 2 * 1024
request_disk = 1GB
request_cpus = $RANDOM_INTEGER(1,4)
transfer_input_files = pairs
transfer_output_files = a, b
transfer_output_remaps = "a = c/d"
queue 2 a, b from [0:2] (
 x.y 1
 z 2
)
""",
    """include : common
if defined n
 max_retries = $EVAL(n + 1)
elif version >= 9.0
 error : no
endif
text @=end
 $REAL(n)
@end
+Name = "x"
priority = 5
retry_until = ExitCode == 3
on_exit_hold = ExitCode =?= 2
periodic_remove = JobStatus == 2 && time() - EnteredCurrentStatus > 60
requirements = OpSys == "LINUX"
concurrency_limits = db:2
max_materialize = 3
deferral_time = 1900000000
allowed_execute_duration = 60
checkpoint_exit_code = 85
notification = Error
log = log
initialdir = sub
queue name matching files p*
queue in a, b
""",
]
DAG = """CONFIG settings
JOB A one.sub DIR .
JOB B {
 executable = program
 arguments = $(x) $(RETRY)
}
SPLICE S inner.dag
SUBDAG EXTERNAL D inner.dag
FINAL Z one.sub NOOP
PARENT A CHILD B S
PARENT S CHILD D
VARS B APPEND x="a $(JOB)" y="\\"b\\""
SCRIPT DEFER 4 10 PRE A program $JOB
SCRIPT POST B program $RETURN
RETRY ALL_NODES 2 UNLESS-EXIT 3
PRE_SKIP A 7
PRIORITY A 5
CATEGORY A slow
MAXJOBS slow 1
ABORT-DAG-ON B 9 RETURN 1
"""
RESCUE = "# Rescue DAG file\nDONE A\nRETRY B 1\n"
BESIDE = {
    "program": "",
    "sub/pairs": "a b\n",
    "pairs": "a b\n",
    "common": "executable = program\nn = 2\n",
    "settings": "DAGMAN_ALWAYS_RUN_POST = true\nDAGMAN_MAX_JOBS_SUBMITTED = 2\n",
    "one.sub": "executable = program\nqueue\n",
    "inner.dag": "JOB I one.sub\n",
}


@pytest.fixture(autouse=True)
def files(harmless, monkeypatch):
    """Low limits on jobs, so that a lucky digit does not build half a million."""
    monkeypatch.setattr(reading, "MOST_JOBS", 200)
    monkeypatch.setattr(request, "LARGEST_ARRAY", 200)
    Path("sub").mkdir()
    for name, text in BESIDE.items():
        Path(name).write_text(text)


def commands_of(name, text):
    Path(name).write_text(text)
    jobs = load(Source(name)).jobs
    assert len({job.id for job in jobs}) == len(jobs)
    for rule in {job.rule for job in jobs}:
        rule.fit_site("local", {})
    for job in jobs:
        job.rule.recipe(job)
    if name.endswith(".dag"):  # these commands depend on how other nodes have ended
        return [job.id for job in jobs]
    return [job.rule.command(job, Setting(job.rule.resources)) for job in jobs]


def test_the_samples_are_sound():
    assert [len(commands_of("job.sh", text)) for text in SCRIPTS] == [4, 1, 1]
    assert [len(commands_of("job.sub", text)) for text in SUBMITS] == [4, 4]
    assert {"A", "B", "S+I", "D", "Z"} <= set(commands_of("job.dag", DAG))


@fuzz(500)
@given(spoiled(SCRIPTS))
@example("#OAR --array-param-file pairs --array 2")
@example("#OAR -l core=\x1c1")
def test_any_script_is_read_or_refused(text):
    with answered_or_refused():
        assert all(commands_of("job.sh", text))


@fuzz(100)
@given(
    *[st.integers(1, 59)] * 4, st.sampled_from(["=", " "]), st.sampled_from([" ", "\r\n#SBATCH\t"])
)
def test_directives_mean_the_same_to_both_schedulers(nodes, cores, hours, minutes, equals, gap):
    options = {"nodes": nodes, "ntasks-per-node": 1, "cpus-per-task": cores, "array": f"1-{nodes}"}
    options["time"] = f"{hours // 24}-{hours % 24}:{minutes}"
    slurm = "#SBATCH " + gap.join(f"--{name}{equals}{value}" for name, value in options.items())
    oar = f"#OAR -l /nodes={nodes}/core={cores},walltime={hours}:{minutes} --array{equals}{nodes}"
    for text in slurm, oar:
        Path("job.sh").write_text(text)
        asked = BatchScript("job.sh").request()
        assert (asked.resources.nodes, asked.resources.cores) == (nodes, cores)
        assert asked.resources.time == hours * 3600 + minutes * 60
        assert list(asked.tasks) == list(range(1, nodes + 1))


@fuzz(500)
@given(spoiled(SUBMITS, ["$(", "$INT(", "$$(", "1/0", 'real("inf")', "undefined", "1e308"]))
@example("error :")
def test_any_submit_file_is_read_or_refused(text):
    with answered_or_refused():
        assert all(commands_of("job.sub", text))


@fuzz(100)
@given(st.lists(st.text(" \t'\"\\=aé", max_size=5), max_size=4))
def test_arguments_that_are_quoted_as_the_manual_says_read_back(arguments):
    quoted = " ".join("'" + one.replace("'", "''") + "'" for one in arguments)
    assert words.arguments('"' + quoted.replace('"', '""') + '"') == arguments


@fuzz(300)
@given(spoiled([DAG], ["job.dag", "INCLUDE ", "SERVICE", " DONE"]), st.just("") | spoiled([RESCUE]))
@example(DAG, RESCUE)
def test_any_dag_and_rescue_file_are_read_or_refused(text, rescue):
    Path("job.dag.rescue001").write_text(rescue)
    with answered_or_refused():
        commands_of("job.dag", text)


@fuzz(60)
@given(
    st.sets(st.tuples(*[st.sampled_from("abcé")] * 2)),
    st.sets(st.sampled_from("abcé")),
    st.randoms(),
)
def test_a_dag_has_the_edges_that_were_written_in_any_order(edges, done, random):
    lines = [f"Job {name}\tone.sub" for name in "abcé"]
    lines += (f" parent {parent}  CHILD \\\r\n {child}" for parent, child in sorted(edges))
    random.shuffle(lines)
    Path("job.dag").write_text("\r\n".join(lines))
    Path("job.dag.rescue001").write_text("".join(f"DONE {name}\n" for name in done))
    dag = read_dag("job.dag", ".", reading.FileReader())
    assert {(parent.name, child.name) for [parent], [child] in dag.links} == edges
    assert {name for name, node in dag.nodes.items() if node.is_done} == done
