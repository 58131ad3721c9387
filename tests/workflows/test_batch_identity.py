"""What a batch script is given from outside: arguments, sbatch's options and variables."""

import pytest
from support.project import until

from jobyard.formats.batch.rule import ScriptRule


def ran(project, *arguments):
    """What the script appended to `ran` in this run."""
    before = len(project.lines("ran"))
    project.run("job.sh", *arguments)
    return sorted(project.lines("ran")[before:])


def test_arguments_reach_the_script_as_they_are_and_are_part_of_it(project):
    project.write("job.sh", '#!/bin/sh\nprintf "[%s]" "$@" >>ran; echo >>ran\n')
    words = "0.1", "-n", "--on", "a b", "$(no)", "", "job.sh", "--"
    assert ran(project, "--", *words) == ["".join(f"[{word}]" for word in words)]
    assert ran(project, "--", *words) == []
    assert "up to date" in project.jobyard("why", "job").stdout
    assert "parameter arguments changed" in project.run("job.sh", "-n", "--", "0.2").stdout
    assert ran(project) == ["[]"]


def test_sbatchs_options_override_the_environment_and_that_the_directives(project):
    project.write(
        "job.sh",
        "#!/bin/sh\n#SBATCH -a 9 -J own --mem-per-cpu=500M\n"
        'echo "$SLURM_ARRAY_TASK_ID $SLURM_JOB_NAME $SLURM_NTASKS $SLURM_MEM_PER_NODE $N" >>ran\n',
    )
    project.env["SBATCH_JOB_NAME"] = "set"
    given = "-kj", 2, "--mem", "20M", "--export=ALL,N=3"
    assert ran(project, *given, "-a", "1") == ["1 set 1 20 3"]
    assert ran(project, *given, "--array=1-2", "-t5", "--mem=30M") == ["2 set 1 30 3"]
    assert ran(project, *given, "-a1", "-J", "-x") == ["1 -x 1 20 3"]
    assert ran(project, *given, "-a1", "-J", "-x", "--ntasks=2") == ["1 -x 2 20 3"]
    project.env["SBATCH_OUTPUT"] = "log"
    assert "give --output" in project.run("job.sh", expect=2).stderr


@pytest.mark.parametrize(
    "words, message",
    [
        (["job.sh", "--set", "LR=5"], "--export=ALL,LR=5"),
        (["job.sh", "--time=soon"], "the command line: --time: 'soon' is not a time limit"),
        (["job.sh", "--array"], "requires an argument"),
        (["job.sh", "--aray=1"], "No such option"),
        (["job.sh", "--test-only"], "--dry-run"),
        (["job.sh", "0.1"], "arguments go after --"),
        (["--time=5"], "needs a batch script"),
        (["oar.sh", "--time=5"], "this script is for oarsub"),
    ],
)
def test_a_mistake_on_the_command_line_runs_nothing(project, words, message):
    project.workflow('wf.job("one", shell="echo >>ran")')
    project.write("job.sh", "#!/bin/sh\necho >>ran\n")
    project.write("oar.sh", "#!/bin/sh\n#OAR -n x\necho >>ran\n")
    assert message in project.run(*words, expect=2).stderr and not project.lines("ran")


@pytest.mark.parametrize(
    "directive, old, new, counts",
    [
        ("", "--export=ALL,output=a", "--export=ALL,output=b", True),
        ("#DW stage_out source=$DW_JOB_STRIPED destination=%x", "-Ja", "-Jb", True),
        ("", "--open-mode=append", "--open-mode=truncate", True),
        ("", "--ntasks-per-socket=1", "--ntasks-per-socket=2", True),
        ("", "-Ja", "-Jb", False),
        ("", "--partition=a", "--partition=b", False),
    ],
)
def test_an_option_that_can_change_the_result_is_part_of_it(project, directive, old, new, counts):
    project.write("job.sh", f"#!/bin/sh\n#SBATCH -o log\n{directive}\necho $output\n")
    assert (identity(project, old) != identity(project, new)) is counts


def test_a_container_is_part_of_it_in_a_directive_too(project):
    project.write("job.sh", "#!/bin/sh\n#SBATCH --container-image=a\ntrue\n")
    before = identity(project)
    project.write("job.sh", "#!/bin/sh\n#SBATCH --container-image=b\ntrue\n")
    assert identity(project) != before


def identity(project, *options):
    rule = ScriptRule(str(project / "job.sh"), options=options)
    (job,) = rule.jobs()
    return rule.recipe(job), rule.conditions(job)


def test_each_attempt_has_a_new_id_that_can_be_a_seed(project):
    project.write("job.sh", "#!/bin/sh\n#SBATCH -a 1-2\necho $SLURM_JOB_ID >>ran; false\n")
    for _ in range(2):
        project.run("job.sh", "-k", "--retries", 1, expect=1)
    ids = set(map(int, project.lines("ran")))
    assert len(ids) == 8 and all(10**8 < one < 2**31 for one in ids)


def test_two_hyphens_still_end_the_options_for_a_workflow(project):
    project.workflow('wf.job("-a", shell="echo a >>ran")\nwf.job("b", shell="echo b >>ran")')
    project.run("workflow.py", "--", "-a")
    project.run("--", "b")
    assert project.lines("ran") == ["a", "b"]


def test_a_variable_that_it_names_is_part_of_it_and_is_never_stored(project, tmp_path):
    project.write("job.sh", '#!/bin/sh\necho "${LR:-none}" >>ran; : "$TMPDIR"\n')
    assert ran(project) == ["none"]
    project.env["LR"] = secret = "a-value-to-keep-secret"
    assert "variable LR was set" in project.jobyard("why", "job").stdout
    assert ran(project) == [secret]
    project.env |= {"TMPDIR": str(tmp_path), "UNNAMED": "1"}
    assert ran(project) == []
    stored = [path for path in (project / ".jobyard").rglob("*") if path.is_file()]
    assert stored and not any(secret.encode() in path.read_bytes() for path in stored)
    project.env["LR"] = "0.2"
    assert ran(project) == ["0.2"]


@pytest.mark.parametrize(
    "code, counts",
    [
        ("echo ${#N}", True),
        ("echo $((N + 1))", True),
        ("python -c 'os.environ[\"N\"]'", True),
        ("printenv N", True),
        ("N=${N:-3}\necho $N", True),
        ("echo $N\nN=3", True),
        ("if x; then\n  N=3\nfi\necho $N", True),
        ("#SBATCH --export=N\n./program", True),
        ("N=3\necho $N", False),
        ("true\n# echo $N\necho N $NN", False),
        ("#SBATCH --export=NONE\necho $N", False),
        ("#SBATCH --export=ALL,N=3\necho $N", False),
    ],
)
def test_which_variables_count(tmp_path, monkeypatch, code, counts):
    (path := tmp_path / "job.sh").write_text(code)
    recipes = []
    for value in "12":
        monkeypatch.setenv("N", value)
        rule = ScriptRule(str(path))
        recipes.append(rule.conditions(rule.jobs()[0]))
    assert (recipes[0] != recipes[1]) == counts


def test_a_job_does_not_start_with_another_value_than_its_record_would_have(project):
    project.write("job.sh", '#!/bin/sh\necho "$LR" >>ran\n')
    project.env["LR"] = "0.2"
    run = project.start("job.sh", "--on", "workers")
    until(lambda: "Waiting for workers" in run.text)
    project.env["LR"] = "0.1"
    worker = project.start(command="worker")
    assert "its value has not reached this node" in run.finish(1) and not project.lines("ran")
    worker.finish()


def test_a_result_from_before_variables_were_recorded_takes_them_as_they_are(project):
    project.write("job.sh", '#!/bin/sh\n#SBATCH -J a -o %x\necho "$LR" >>ran\n')
    project.env["LR"] = "0.1"
    usual = project.command
    project.command = [
        usual[0],
        "-c",
        "from jobyard.formats.batch import rule; rule.ScriptRule.conditions = lambda *_: None\n"
        "rule.ScriptRule.variables_for_scripts = lambda *_: {}\n"
        "from jobyard.cli import main; main()",
    ]
    assert ran(project) == ["0.1"]
    project.command, project.env["LR"] = usual, "0.2"
    assert ran(project) == []
    project.env["LR"] = "0.3"
    assert ran(project) == ["0.3"]


def test_no_attempt_overwrites_the_log_of_another(project):
    code = 'echo "$JOBYARD_ATTEMPT"; test -n "$SLURM_RESTART_COUNT"\n'
    project.write("job.sh", "#SBATCH -o job-%j.out\n" + code)
    project.write("array.sh", "#SBATCH -a 1 -o array-%A_%a.out\n" + code)
    project.run("job.sh", "array.sh", "--retries", 1)
    project.run("job.sh", "array.sh", "--retries", 1, "--force", "*")
    for name in "job", "array":
        assert sorted(log.read_text()[0] for log in project.path.glob(f"{name}-*")) == [*"1122"]
