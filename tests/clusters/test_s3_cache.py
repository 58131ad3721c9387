"""The shared cache on a real S3 server."""

import os
import shutil

import s3fs


def test_hits_and_eviction_in_a_bucket(project):
    root = f"s3://{os.environ['TESTBED_S3_BUCKET']}/{os.urandom(4).hex()}"
    project.write("jobyard.toml", f'[cache]\nlocation = "{root}"\nsize = "1500K"\n')
    project.workflow("""
        wf.rule("r", output=directory("{n}.d"), cache=True, shell='''echo {wildcards.n} >> ../ran
            mkdir -p {output}/empty; head -c 1M /dev/zero > "{output}/t [1]"
            chmod +x {output}/t*''')
    """)
    for name in "aab":
        assert "did not take" not in project.run(f"{name}.d").text
        assert os.access(project / f"{name}.d/t [1]", os.X_OK)
        assert (project / f"{name}.d/empty").is_dir()
        shutil.rmtree(project / f"{name}.d")
    assert project.lines("../ran") == ["a", "b"]
    assert len(s3fs.S3FileSystem().glob(f"{root}/entries/*/*/entry.json")) == 1
