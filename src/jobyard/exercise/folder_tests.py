"""Tests that are a folder, with a submit file or a batch script. Each runs from a copy."""

from __future__ import annotations

import glob
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from shlex import join, quote

from jobyard.exercise.records import Sample, Status, Target
from jobyard.exercise.sampling import safe_name, sample_folder
from jobyard.exercise.tests import Test, main_file
from jobyard.formats.batch.member import Member
from jobyard.formats.batch.rule import ScriptRule
from jobyard.formats.htcondor import submit
from jobyard.formats.htcondor.jobs import ProcessRule
from jobyard.model.errors import JobyardError
from jobyard.model.extra_files import ExtraFiles
from jobyard.model.files import STATE_FOLDER
from jobyard.model.job import Job, Setting
from jobyard.model.records import Attempt
from jobyard.store.logs import read_log, tail_of_file

_NOT_COPIED = ("results", STATE_FOLDER, ".git")
_SAY_NODES = (
    "echo jobyard: nodes $(env | sed -n 's/^SLURM_JOB_NODELIST[A-Z_0-9]*=//p' |"
    " xargs -n 1 scontrol show hostnames)"
)
_NODES = re.compile(r"^jobyard: nodes(.*)\n?", re.MULTILINE)


class FolderTest(Test):
    def __init__(self, name: str, source: str) -> None:
        super().__init__(name)
        self._source = source

    def prepare(self) -> None:
        if os.path.realpath(".").startswith(os.path.realpath(self._source) + "/"):
            problem = "the working folder is inside this test, which would be copied into it"
            raise JobyardError(problem, "Name another with -w.", self._source)
        shutil.copytree(
            self._source,
            self.name,
            ignore=lambda folder, _: _NOT_COPIED if folder == self._source else (),
            ignore_dangling_symlinks=True,
        )
        for folder, _, _ in os.walk(self.name):  # the original may be read-only
            os.chmod(folder, os.stat(folder).st_mode | 0o700)

    def jobs(self, target: Target) -> list[Job]:
        os.makedirs(folder := f"{self.name}/{sample_folder(target)}", exist_ok=True)
        main = main_file(self.name)
        try:
            if main.lower().endswith(".sub"):
                return self._processes(main, target)
            rule = _Script(f"{self.name}/{main}", folder, _macros(target))
        except JobyardError as error:  # it is the original that needs mending
            place = error.place.removeprefix(f"{self.name}/")
            raise JobyardError(
                error.problem, error.remedy, os.path.join(self._source, place)
            ) from None
        jobs = rule.jobs()
        for job in jobs:
            job.inputs = rule.files
        return jobs

    def _processes(self, main: str, target: Target) -> list[Job]:
        name = f"{self.name}-{safe_name(target.resource)}-{target.number}"
        jobs = list(submit.load(main, name=name, folder=self.name, macros=_macros(target)).jobs)
        if not jobs:
            raise JobyardError("it queues no job", "End it with `queue`.", main)
        for job in jobs:
            assert isinstance(job.rule, ProcessRule)
            job.rule.traces = ()  # samples may share a file, and none is to run twice
            for path in job.rule.program.needs():
                if not os.path.exists(path):
                    self.fault = f"its input {path.removeprefix(f'{self.name}/')} is missing"
        return jobs

    def review(self, sample: Sample, target: Target, attempt: Attempt, seen: float) -> None:
        if said := _NODES.match(next(read_log(attempt), b"").decode(errors="replace")):
            sample.partners = sorted(set(said[1].split()) - {target.node})
            sample.output = _NODES.sub("", sample.output)
        folder = glob.escape(f"{self.name}/{sample_folder(target)}")
        printed = map(tail_of_file, sorted(glob.glob(f"{folder}/*out"))[:3])
        new = [text for text in printed if text not in sample.output]
        sample.output = "\n".join(filter(None, [*new, sample.output]))
        if sample.status is Status.FAIL and sample.output:
            sample.reason += f": {sample.output.splitlines()[-1][:200]}"


class _Script(ScriptRule):
    """A test's batch script, which runs in its sample's folder among links to the test's files."""

    def __init__(self, path: str, folder: str, variables: dict[str, str]) -> None:
        super().__init__(path)
        home = os.path.dirname(path)
        self.files = tuple(
            f"{home}/{name}" for name in sorted(os.listdir(home)) if name != "results"
        )
        self._inherited = {}  # a test looks at the node's variables, not at ours
        self._folder = folder
        self._variables = variables

    def variables_for_scripts(self, inherited: Mapping[str, str]) -> Mapping[str, str]:
        return {}

    def extra_files(self, job: Job, setting: Setting) -> ExtraFiles:
        return ExtraFiles(setting.extras_folder, places=(self._folder,))

    def _set_up(self, member: Member, setting: Setting) -> Iterator[str]:
        if setting.resources.nodes > 1 or setting.resources.components:
            yield _SAY_NODES
        yield "top=$PWD"
        yield from super()._set_up(member, setting)
        yield join(["export", *(f"{name}={value}" for name, value in self._variables.items())])
        if not self._request.folder:
            folder = quote(f"{setting.extras_folder}/0" if setting.extras_folder else self._folder)
            yield f'mkdir -p "$top"/{folder}; cd "$top"/{folder}'
            yield "ln -sf " + " ".join(f'"$top"/{quote(path)}' for path in self.files) + " ."
            yield 'export SLURM_SUBMIT_DIR="$PWD" OAR_WORKDIR="$PWD" OAR_WORKING_DIRECTORY="$PWD"'


def _macros(target: Target) -> dict[str, str]:
    folder = sample_folder(target)
    return {
        "ResourceName": safe_name(target.resource),
        "resource_dir": os.path.dirname(folder),
        "sample_dir": folder,
        "SampleNumber": str(target.number),
    }
