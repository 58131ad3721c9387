"""Keep what one commit of Jobyard writes, for every later version to open.

    python tests/compatibility/add_version.py COMMIT

It needs Linux and `unshare`. The runs happen under a made-up host name, in a folder that only
they see, so that nothing of this machine gets into the archive.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
STAGE = Path("/mnt")
UNSHARE = "unshare --map-root-user --mount --uts --pid --fork --mount-proc sh -ec"
HIDE = """
mkdir "$1/python" "$1/tests"
mount --bind "$2" "$1/python"
mount --bind "$3" "$1/tests"
mount --rbind "$1" /mnt
cd /mnt
echo 00000000-0000-0000-0000-000000000000 >boot
mount --bind boot /proc/sys/kernel/random/boot_id
for editable in python/lib/*/site-packages/*jobyard*.pth; do
    [ ! -e "$editable" ] || mount --bind /dev/null "$editable"
done
hostname login.example.org
env -i PATH=/usr/bin:/bin LANG=C.UTF-8 USER=someone PYTHONPATH=/mnt/src:/mnt/tests \\
    /mnt/python/bin/python /mnt/tests/compatibility/add_version.py --hidden
"""

WORKFLOW = """
import math
from pathlib import Path

names = glob_wildcards("texts/{name}.txt").name
SCALE = {"factor": 2.5}

wf.rule("count", input="texts/{name}.txt", output=temp("counts/{name}"), memory="10M",
        params={"flags": ["-w"], "table": {"b": 1.5, "a": None}, "where": Path("é"), "set": {2, 1}},
        shell="echo count >>ran; wc {params.flags} <{input} >{output}  # on {cores} cores")

def scaled(number):
    return math.floor(number * SCALE["factor"])

@wf.rule("total", input=expand("counts/{name}", name=names), output={"sum": "total.txt"})
def total(job):
    '''A function, with a helper and a global.'''
    with open("ran", "a") as ran:
        print("total", file=ran)
    job.output.sum.write_text(f"{scaled(sum(int(path.read_text()) for path in job.input))}")

wf.job("folder", input="texts", output=directory("copy"),
       shell="echo folder >>ran; cp -r {input} {output}")
wf.job("announce", after=["total", "folder"], shell="echo announce | tee -a ran")
wf.job("failing", output="failing.txt", retries=1,
       shell="echo failing | tee -a ran {output}; test -e mended")
wf.job("held", on_failure="hold", shell="echo held >>ran; test -e mended")
if Path("second").exists():
    wf.job("unseen", output="unseen.txt",
           shell="echo unseen | tee -a ran {output}; until [ -e go ]; do sleep 0.1; done")
    wf.job("child", input="unseen.txt", shell="echo child >>ran")

wf.rule("split", input="texts/a.txt", output=temp(directory("words")), decides=True,
        shell="echo split >>ran; mkdir {output}; cd {output}; touch $(cat ../{input})")
wf.rule("size", input="words/{word}", output="sizes/{word}",
        shell="echo size >>ran; wc -c {input} >{output}")

def sizes(wildcards):
    return expand("sizes/{word}", word=glob_wildcards(wf.outputs_of("split")[0] / "{word}").word)

wf.job("gather", input=sizes, output="sizes.txt", shell="echo gather >>ran; cat {input} >{output}")
wf.rule("write", input="texts/b.txt", output=pipe("stream"),
        shell="echo write >>ran; cat {input} >{output}")
wf.job("read", input="stream", output="read.txt", shell="echo read >>ran; cat {input} >{output}")
wf.job("staged", input="texts/a.txt", output="staged.txt", scratch="1M", buffers="genome",
       shell="echo staged >>ran; cat {input} {buffer.genome}/b.txt >{output}")
"""


def write_state():
    from support import interface
    from support.project import Project, until

    project = Project(STAGE)
    project.write("texts/a.txt", "one two\n")
    project.write("texts/b.txt", "three\n")
    project.write("commands.txt", "echo listed >>ran\n")
    project.workflow(WORKFLOW)
    project.write("jobyard.toml", '[pools.fast]\npath = "../pool"\ncapacity = "10M"\n')
    project.jobyard("buffer", "create", "genome", "--size=1M", "--from=texts/b.txt", "--shared")
    project.jobyard("nodes", "exclude", "n3", "--on", "slurm", "--reason", "bad fan")
    project.jobyard("exercise", "cpu")
    project.run("commands.txt")
    project.run("-k", "-j", 2, expect=1)

    project.write("second")
    run = project.start("-k", "-j", 2)
    settled = {"unseen": "running", "failing": "failed"}.items()
    until(
        lambda: project.lines("ran").count("failing") == 4 and settled <= project.states().items()
    )
    run.kill()
    project.write("go")
    until(lambda: not project.processes())

    kept = STAGE / "kept"
    for name in "project", "pool", "state":
        shutil.copytree(STAGE / name, kept / name, symlinks=True)
    recollections = interface.ask(project, interface.RECOLLECTIONS)
    (kept / "answers.json").write_text(json.dumps(recollections))


def check_is_anonymous(folder):
    private = {os.uname().nodename, sys.prefix, str(HERE.parents[1]), str(folder.parent)}
    private |= {f"{Path.home()}/", *sys.path} - {p for p in sys.path if p.startswith("/usr/lib")}
    for path in filter(Path.is_file, folder.rglob("*")):
        if found := [
            word for word in private if len(word) > 3 and word.encode() in path.read_bytes()
        ]:
            sys.exit(f"{path.relative_to(folder)} mentions {found[0]}")


def anonymous(member):
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


def git(*arguments):
    return subprocess.check_output(["git", *arguments], cwd=HERE.parents[1])


def main(commit):
    commit = git("rev-parse", "--short=7", commit).decode().strip()
    name = f"{int(git('rev-list', '--count', commit)):05}-{commit}"  # they sort by age
    with tempfile.TemporaryDirectory() as stage:
        subprocess.run(["tar", "-xC", stage], input=git("archive", commit, "src"), check=True)
        arguments = stage, sys.prefix, HERE.parent
        subprocess.run([*UNSHARE.split(), HIDE, "sh", *arguments], check=True)
        check_is_anonymous(kept := Path(stage, "kept"))
        with tarfile.open(HERE / "versions" / f"{name}.tar.xz", "w:xz") as archive:
            archive.add(kept, ".", filter=anonymous)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    write_state() if sys.argv[1] == "--hidden" else main(sys.argv[1])
