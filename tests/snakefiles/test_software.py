"""A Snakefile's `conda:` and `container:`, with real conda and Apptainer."""

import io
import json
import re
import shutil
import subprocess
import tarfile

from support.programs import need
from support.snakefiles import assert_idle, forked


def make_channel(folder):
    """A conda channel with one package, `tree`, which has one program."""
    index = {"name": "tree", "version": "1", "build": "0", "build_number": 0, "depends": []}
    files = {
        "bin/tree": "#!/bin/sh\n",
        "info/files": "bin/tree",
        "info/index.json": json.dumps(index),
    }
    (folder / "noarch").mkdir(parents=True)
    with tarfile.open(folder / "noarch/tree-1-0.tar.bz2", "w:bz2") as package:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(text), 0o755
            package.addfile(member, io.BytesIO(text.encode()))
    listing = {"info": {"subdir": "noarch"}, "packages": {"tree-1-0.tar.bz2": index}}
    (folder / "noarch/repodata.json").write_text(json.dumps(listing))
    return folder.as_uri()


def test_a_rule_runs_in_its_conda_environment(project, tmp_path):
    need("conda")
    project.write("tiny.yaml", f"channels: [{make_channel(tmp_path / 'c')}]\ndependencies: [tree]")
    project.env |= {
        "CONDA_NUMBER_CHANNEL_NOTICES": "0",
        "CONDA_REGISTER_ENVS": "false",
        "CONDA_PKGS_DIRS": str(tmp_path / "packages"),
    }
    project.write(
        "Snakefile",
        'rule a:\n output: "a"\n conda: "tiny.yaml"\n shell: "type -p tree > {output}"\n',
    )
    run = "jobyard", project.path, "run", "--snakemake=--sdm conda"
    assert json.loads(forked(*run, "-n", "--json").text)["jobs"][0]["command"] == "type -p tree > a"
    assert (reply := forked(*run, env=project.env, seconds=600)).status == 0, reply.text
    assert project.read("a").startswith(str(project / ".snakemake/conda"))
    assert_idle(forked(*run, env=project.env))
    assert "tiny.yaml: tree" in project.jobyard("provenance", "a").stdout
    shell = forked("jobyard", project.path, "shell", "a", "--", "which", "tree", env=project.env)
    assert shell.stdout == project.read("a"), shell.text


def test_a_rule_runs_in_its_container(project, tmp_path):
    root = tmp_path / "image"
    (root / "bin").mkdir(parents=True)
    shutil.copy(need("busybox"), root / "bin")
    for name in "sh", "cat":
        (root / "bin" / name).symlink_to("busybox")
    bash = need("bash")
    for path in bash, *re.findall(r"/\S+", subprocess.check_output(["ldd", bash], text=True)):
        (copy := root / path.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)
    (root / "marker").write_text("inside\n")
    project.env |= {"APPTAINER_NO_PRIVS": "1", "APPTAINER_CONFIGDIR": str(tmp_path / "apptainer")}
    build = [need("apptainer"), "build", project / "tiny.sif", root]
    subprocess.run(build, env=project.env, check=True, capture_output=True)
    project.write(
        "Snakefile",
        'rule a:\n output: "a"\n container: "tiny.sif"\n shell: "cat /marker > {output}"\n',
    )
    reply = forked("jobyard", project.path, "run", "--snakemake=--sdm apptainer", env=project.env)
    assert reply.status == 0, reply.text
    assert project.read("a") == "inside\n"
    assert project.history()[0]["command"] == "cat /marker > a"
    (project / "a").unlink()
    words = "shell", "a", "--", "sh", "-c", "cat /marker; run-job"
    shell = forked("jobyard", project.path, *words, env=project.env)
    assert shell.stdout == "inside\n" and project.read("a") == "inside\n", shell.text
