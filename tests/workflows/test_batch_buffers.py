"""Burst buffer directives in batch scripts, on Jobyard's own pools."""

import pytest

from jobyard import JobyardError
from jobyard.formats.batch.rule import ScriptRule
from jobyard.model.buffer import BufferRequest, BufferTransfer, Persistent

M, G = 1 << 20, 1 << 30


@pytest.fixture
def rule(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(text, backend="local", **options):
        (tmp_path / "job.sh").write_text(f"#!/bin/sh\n{text}\ntrue\n#DW jobdw capacity=1P")
        rule = ScriptRule("job.sh")
        rule.fit_site(backend, options)
        return rule

    return read


def test_directives_become_one_request(rule, tmp_path, capsys):
    script = rule(
        "#SBATCH -N 2 -J a%b -D sub -A lab\n#DW jobdw type=scratch \\\n#DW capacity=1.5G\n\n"
        "#DW swap 2\n#BB destroy_persistent name=old hurry\n"
        "#BB create_persistent name=new capacity=1MB access=striped\n#DW persistentdw name=ref\n"
        '#DW stage_in type=file source="%d/%x y%q" destination=$DW_JOB_STRIPED/%%\n'
        "#DW stage_out type=directory source=out destination=\\\\%j\n"
        "#SBATCH hetjob\n#BB_LUA pool=fast capacity=1m/node\n#BB_LUA"
    )
    assert script.buffer_for(script.jobs()[0], 0) == BufferRequest(
        int(5.5 * G) + M,
        pool="fast",
        stage_in=(BufferTransfer(f"{tmp_path}/sub/a%b y", "$DW_JOB_STRIPED/%"),),
        stage_out=(BufferTransfer("out", "sub/%j"),),
        uses=("ref",),
        creates=(Persistent("new", 10**6),),
        destroys=("old",),
        hurry=True,
        account="lab",
    )
    said = capsys.readouterr().err
    assert "job.sh:16: this is only a comment" in said
    assert rule("#BB_LUA").buffer is None


def test_slurm_gets_directives_as_written_but_for_the_array(rule):
    text = "#SBATCH -a 12\n#DW jobdw capacity=2N x=%a%b-%j-%%a-%x"
    script = rule(text, "slurm", native_buffers=True)
    assert script.buffer is None
    assert script.directives(script.jobs()[0]) == (("#DW jobdw capacity=2N x=122-%j-%%a-job.sh",),)


@pytest.mark.parametrize(
    "text, message",
    [
        ("#BB_LUA capacity=1G fetch=x", "2: only Slurm's plugin could carry out 'fetch'"),
        ("#DW jobdw capacity=3XB", "2: '3XB' is not a size"),
        ("#DW jobdw capacity=2N", "2: 2N counts a DataWarp's nodes"),
        ("#DW jobdw capacty=1G", "2: jobdw needs capacity="),
        ("#DW jobwd capacity=1G", "2: 'jobwd' is not a directive"),
        ("#DW jobdw \\\n#BB capacity=1G", "2: this line ends in a backslash"),
        ("#DW stage_in source=a destination=b", "2: there is no buffer"),
        ("#DW stage_out source=a destination=$WORK/a", "2: .* starts with a variable"),
        ("#BB destroy_persistent name=a\n#BB destroy_persistent name=b hurry", "3: a job hurries"),
        ("#BB create_persistent name=1st capacity=1G", "2: '1st' cannot name a buffer"),
        ("#BB_LUA pool=a capacity=1G\n#BB_LUA pool=b capacity=1G", "3: .* uses the pool 'a'"),
    ],
)
def test_a_bad_directive_is_refused_with_its_line(rule, text, message):
    with pytest.raises(JobyardError, match=f"job.sh:{message}"):
        rule(text)


def test_an_array_stages_through_job_and_persistent_buffers(project, tmp_path):
    (pool := tmp_path / "pool").mkdir()
    project.write("jobyard.toml", f'[pools.fast]\npath = "{pool}"\ncapacity = "100M"\n')
    for name in "in/1", "in/2", "ref/genome":
        project.write(name, f"{name}\n")
    project.write("list", "ref/genome $DW_PERSISTENT_STRIPED_ref/genome\n")
    project.write(
        "load.sh",
        "#BB create_persistent name=ref capacity=2M\n#DW stage_in type=list source=list\ntrue",
    )
    project.write(
        "job.sh",
        "#!/bin/bash\n#SBATCH --array=1-2\n#DW jobdw capacity=60M\n#DW persistentdw name=ref\n"
        "#DW stage_in type=file source=in/%a destination=$DW_JOB_STRIPED/in\n"
        "#DW stage_out type=file source=$DW_JOB_STRIPED/%j destination=out/%a\n"
        'cd "$DW_JOB_STRIPED"; cat in "$DW_PERSISTENT_STRIPED_ref/genome" > "$SLURM_JOB_ID"\n',
    )
    project.write("drop.sh", "#BB destroy_persistent name=ref\ntrue")
    for script in "load.sh", "job.sh", "drop.sh":
        project.run(script)
    assert [project.read(f"out/{n}") for n in (1, 2)] == [f"in/{n}\nref/genome\n" for n in (1, 2)]
    assert not [path for path in pool.rglob("*") if path.name in ("in", "genome")]
