"""The scripts of slurm_corpus.txt, side by side: under sbatch, and in Jobyard on Slurm and here."""

import re
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from support.project import Project, until
from support.site_runs import PATIENCE, on

SITES = {"local": ["-j", 16], "slurm": on("slurm", poll=2)}
VARIABLES = {"INHERITED": "from outside", "OTHER": "too"}


@dataclass
class Case:
    name: str
    script: str
    options: list
    arguments: list
    refused_on: list
    files: dict


def read_corpus():
    for text in re.split(r"(?m)^=== ", Path(__file__).with_name("slurm_corpus.txt").read_text())[
        1:
    ]:
        heading, _, body = text.partition("\n")
        script, *words = shlex.split(heading)
        name, end = Path(script).stem, [*words, "--"].index("--")
        refusal = re.match(r"(?:! (.*)\n)?", body)
        parts = re.split(
            r"(?m)^--- (.*)\n", body[refusal.end() :].rstrip().replace("@@", name) + "\n"
        )
        files = dict(zip([script, *parts[1::2]], parts[::2], strict=True))
        yield Case(name, script, words[:end], words[end + 1 :], (refusal[1] or "").split(), files)


CASES = list(read_corpus())


def slurm(project, *argv):
    options = {"cwd": project.path, "env": project.env, "text": True}
    return subprocess.run(argv, check=True, capture_output=True, **options).stdout


def await_queue(project):
    """Until Slurm has no job of this folder. A requeued one would wait for two minutes."""

    def is_empty():
        rows = [line.split("|") for line in slurm(project, "squeue", "-ho%Z|%i|%j|%r").splitlines()]
        ours = [row[1:] for row in rows if Path(row[0]).is_relative_to(project.path)]
        for job, name, reason in ours:
            if (name, reason) == ("requeue.sh", "BeginTime"):
                subprocess.run(["scontrol", "update", f"JobId={job}", "StartTime=now+2"])
        return not ours

    until(is_empty, PATIENCE, pause=3)


def under_sbatch(project):
    """The names of the scripts that failed."""
    ids = {
        slurm(
            project, "sbatch", "--parsable", *one.options, one.script, *one.arguments
        ).strip(): one
        for one in CASES
    }
    await_queue(project)
    rows = map(str.split, slurm(project, "squeue", "-htFAILED", "-o%F").splitlines())
    return {ids[job].name for (job,) in rows if job in ids}


def under_jobyard(project, site):
    for case in CASES:
        if site in case.refused_on:
            assert f"{case.script}:" in project.run(case.script, *SITES[site], expect=2).stderr
    accepted = [case for case in CASES if site not in case.refused_on]
    for case in accepted:
        if case.options or case.arguments:
            words = *case.options, case.script, "--", *case.arguments
            project.run(*SITES[site], *words, seconds=PATIENCE)
    others = [case.script for case in accepted if not (case.options or case.arguments)]
    project.run(*others, "-k", *SITES[site], expect=1, seconds=PATIENCE)
    await_queue(project)
    return {job for job, state in project.states().items() if state != "done"}


def files_of(project):
    """By the name of the script that they belong to."""
    found = {}
    for path in filter(Path.is_file, project.path.rglob("*")):
        name = re.sub(r"id\d+", "id", str(path.relative_to(project.path)))
        if not name.startswith((".jobyard", "slurm-")):
            found.setdefault(name.partition(".")[0], {})[name] = path.read_text()
    return found


def test_each_script_does_what_it_does_under_sbatch_or_is_refused(tmp_path):
    projects = {}
    for way in "sbatch", *SITES:
        (tmp_path / way).mkdir()
        projects[way] = project = Project(tmp_path / way)
        project.env |= VARIABLES
        project.command = [*project.command]  # forks are not for several threads
        for case in CASES:
            for name, text in case.files.items():
                project.write(name, text)
    try:
        with ThreadPoolExecutor(3) as pool:
            runs = {site: pool.submit(under_jobyard, projects[site], site) for site in SITES}
            failed, made = under_sbatch(projects["sbatch"]), files_of(projects["sbatch"])
    finally:
        for project in projects.values():
            project.close()
    assert len(CASES) >= 30 and failed == {"strict", "scratch", "rescue"}
    assert [case.name for case in CASES if made[case.name] == case.files] == ["testonly"]
    found, wanted = {}, {}
    for site, run in runs.items():
        refused = {case.name: case.files for case in CASES if site in case.refused_on}
        for name, files in (made | refused).items():
            wanted[site, name] = files, name in failed - refused.keys()
        for name, files in files_of(projects[site]).items():
            found[site, name] = files, name in run.result()
    differing = [key for key in wanted | found if wanted.get(key) != found.get(key)]
    assert not differing, "\n".join(f"{k}\n  {wanted.get(k)}\n  {found.get(k)}" for k in differing)
