"""A new user's slips get a remedy, and other ways of spelling a thing are understood."""

import pytest

POOL = 'path = "pool"\ncapacity = "1G"\n'


@pytest.mark.parametrize(
    "files, command, said",
    [
        ({"jobyard.toml": f"[pools]\n{POOL}"}, "buffer list", "Write [pools.NAME] above it"),
        ({"job.sh": "#SBATCH\xa0-c 2\ntrue"}, "run job.sh", "with plain spaces"),
        ({}, "report -o run.pdf", "Name it .html"),
        ({}, "nodes exclude n[3-1] --on ssh", "Write n1,n2"),
        (
            {"workflow.py": "", "c.yaml": "a: 1\nb:\xa02\nc: 3\n"},
            "run --config c.yaml",
            "c.yaml:2: ",
        ),
    ],
)
def test_a_slip_is_refused_with_its_remedy(project, files, command, said):
    for name, text in files.items():
        project.write(name, text)
    assert said in project.jobyard(*command.split(), expect=2).stderr


def test_a_pools_commands_are_found_in_any_letter_case(project):
    project.write("jobyard.toml", f'[Pools.fast]\n{POOL}[Pools.fast.Commands]\nStatus = "echo up"')
    assert project.json("buffer", "status")["status"]["fast"].strip() == "up"


def test_nodes_can_be_named_as_slurm_prints_them(project):
    nodes = project.json("nodes", "exclude", "n[09-10,7],gpu", "--on", "ssh")["nodes"]
    assert [one["node"] for one in nodes] == ["gpu", "n09", "n10", "n7"]
