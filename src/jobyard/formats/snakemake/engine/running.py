"""Run a Snakefile's jobs, as plain shell commands or through Snakemake, and its handlers."""

from __future__ import annotations

import hashlib
import inspect
import logging
import math
import os
import re
import shutil
import sys
import tempfile
import textwrap
import time
from collections.abc import Callable
from functools import cache
from itertools import chain, takewhile
from shlex import join
from types import SimpleNamespace
from typing import Any, Final

from snakemake import checkpoints, exceptions
from snakemake.executors import local
from snakemake.io import is_flagged
from snakemake.logging import logger
from snakemake.settings.types import DeploymentMethod

from jobyard.formats.snakemake.engine.jobs import is_hidden, write_stand_in
from jobyard.formats.snakemake.engine.patching import SHELL, Intercepted, intercept, replaced
from jobyard.formats.snakemake.engine.results import SnakefileResults
from jobyard.formats.snakemake.facts import TIMESTAMP, JobFacts, JobRequest, Shell
from jobyard.formats.snakemake.workdir import exclusively
from jobyard.model.fingerprint import STAND_INS

_MOMENTS: Final = {"start": "_onstart", "success": "_onsuccess", "failure": "_onerror"}


class Snakefile(SnakefileResults):
    """A Snakefile whose jobs can be planned and run."""

    def shell(self, step: JobFacts, attempt: int, threads: int) -> Shell | None:
        """What Snakemake would start, unless the job needs more of it than a shell."""
        job, remote = step.native, self.invocation.remote and not step.local
        if not self._is_plain(job, remote):
            return None
        with self._inside(step.place):
            if _may_read_inputs(job.rule) and not all(map(os.path.exists, job.input)):
                return None
            temporary = self._set_attempt(job, attempt, threads).get("tmpdir") or ""
            job._params = job._non_derived_params = None
            executable, command = self._shell_call(job)
            if self._source_cache in command:
                return None
        return Shell(
            "" if executable == _bash() else executable or "sh",
            command,
            self._variables,
            self.folder,
            "" if temporary == tempfile.gettempdir() else str(temporary),
            list(map(str, job.log)),
            [
                f"{path}/{TIMESTAMP}" if path.is_directory else str(path)
                for path in job.output
                if path in job.touch_output
            ],
            [str(path) for path in job.output if path.is_directory],
        )

    def _is_plain(self, job: Any, remote: bool) -> bool:
        rule = job.rule
        if rule.norun:
            return not any(map(is_hidden, job.output)) and not job.benchmark
        if not rule.is_shell or rule.shadow_depth or job.benchmark or self._has_software(job):
            return False
        if remote and _depends_on_node(rule):
            return False
        files = chain(job.input, job.output, job.log)
        return not any(is_hidden(path) or is_flagged(path, "ensure") for path in files)

    def _shell_call(self, job: Any) -> tuple[str | None, str]:
        if job.rule.norun:
            return _bash(), ""
        _ = job.params  # they may use what is replaced below
        with replaced(self._workflow, async_run=lambda preparation: preparation.close()):
            arguments = self._executor.job_args_and_prepare(job)
        return _intercepted(lambda: local.run_wrapper(*arguments))

    def software_names(self, step: JobFacts) -> dict[str, str]:
        """The software that is switched on for a job."""
        job, names = step.native, {}
        methods = self._workflow.deployment_settings.deployment_method
        with self._inside(step.place):
            if DeploymentMethod.ENV_MODULES in methods and job.env_modules:
                names["modules"] = " ".join(job.env_modules.names)
            if DeploymentMethod.CONDA in methods and (spec := job.conda_env_spec):
                names["conda"] = self._name_of(spec)
            if DeploymentMethod.APPTAINER in methods and job.container_img_url:
                names["container"] = job.container_img_url
        return names

    def _name_of(self, environment: Any) -> str:
        if file := getattr(environment, "file", None):
            name = str(file.get_path_or_uri(secret_free=True))
            return name if "://" in name else self._snapshot.name(name)
        return str(getattr(environment, "name", None) or environment.path)

    def texts(self) -> dict[str, bytes]:
        """Its own files, its scripts and those of its conda environments, as they were read."""
        with self._inside():
            files = [one.get_path_or_uri(secret_free=True) for one in self._workflow.included]
            scripts = ((one.basedir, one.script or one.notebook) for one in self._workflow.rules)
            files += (os.path.join(str(at), name) for at, name in scripts if isinstance(name, str))
            if DeploymentMethod.CONDA in self._workflow.deployment_settings.deployment_method:
                rules = (one for one in self._workflow.rules if isinstance(one.conda_env, str))
                files += (os.path.join(str(one.basedir), one.conda_env) for one in rules)
            found = {self._snapshot.name(path): self._snapshot.read(path) for path in files}
        return {path: text for path, text in found.items() if text}

    @property
    def config(self) -> dict[str, Any]:
        return dict(self._workflow.config)

    def in_place_of(self, step: JobFacts, threads: int, command: str) -> Shell:
        """What Snakemake would start if this were the job's command. It builds the software.

        The `command` gets the job's own as its arguments, where `Rule.shell_set_up` calls for that.
        """
        job = step.native
        if self._has_software(job):
            self.start()
        with self._inside(step.place):
            temporary = self._set_attempt(job, 1, threads).get("tmpdir") or ""
            with replaced(self._workflow, async_run=lambda preparation: preparation.close()):
                arguments = self._executor.job_args_and_prepare(job)
            given = inspect.signature(local.run_wrapper).bind(*arguments).arguments
            names = "conda_env", "container_img", "singularity_args", "env_modules"
            if job.rule.is_shell and self._has_software(job):  # which must not be entered twice
                bare = given | dict.fromkeys((*names, "benchmark"))
                executable, own = _intercepted(lambda: local.run_wrapper(**bare))
                command += " " + join([os.path.basename(executable or "sh"), "-c", own])
            context = {name: given[name] for name in (*names, "conda_base_path")}
            context |= {"is_shell": True, "resources": job.resources, "words": command}
            executable, whole = _intercepted(lambda: SHELL.shell("{words}", **context))
        folder = "" if temporary == tempfile.gettempdir() else str(temporary)
        return Shell(executable or "sh", whole, self._variables, self.folder, folder, [], [], [])

    @property
    def _executor(self) -> Any:
        executor = object.__new__(local.Executor)
        executor.workflow, executor.dag = self._workflow, self._dag
        return executor

    def body(self, step: JobFacts, attempt: int, threads: int) -> str:
        """What a job runs through Snakemake, filled in. What needs a missing input is `<TBD>`."""
        job, rule = step.native, step.native.rule
        with self._inside(step.place):
            try:
                self._set_attempt(job, attempt, threads)
                job._params = job._non_derived_params = None
                _ = job.params
            except Exception:
                if all(map(os.path.exists, job.input)):
                    raise
                return inspect.cleandoc(rule.shellcmd or "") + "  # filled in when its inputs exist"
            if rule.shellcmd:
                return inspect.cleandoc(job.shellcmd)
            if name := self._script(job):
                path = name if "://" in name else self._workdir.outside(name)
                return f"{'script' if rule.script else 'notebook'}: {path}"
            for kind in "wrapper", "cwl", "template_engine":
                if value := getattr(rule, kind):
                    return f"{kind}: {value}"
            return f"run:  # {step.place}{self._run_block(rule)}" if rule.is_run else ":"

    def _run_block(self, rule: Any) -> str:
        """The lines of a `run:` block, as its Snakefile has them. Snakemake's copy repeats some."""
        code = rule.run_func.__code__
        lines = (self._snapshot.read(code.co_filename) or b"").decode(errors="replace").splitlines()
        last = self._workflow.linemaps[code.co_filename].get(
            max(n or 0 for *_, n in code.co_lines()), 0
        )
        heads = (n for n in range(min(last, len(lines)))[::-1] if re.match(r"\s+run\s*:", lines[n]))
        if (head := next(heads, None)) is None:
            return ""
        margin, _, rest = lines[head].partition("run")
        block = takewhile(lambda one: not one.removeprefix(margin)[:1].strip(), lines[head + 1 :])
        text = textwrap.dedent("\n".join(block)).rstrip() or rest.partition(":")[2].strip()
        return "\n" + textwrap.indent(text, "    ")

    def logs(self, step: JobFacts) -> tuple[str, ...]:
        return tuple(self._workdir.outside(one) for one in step.native.log if not one.is_storage)

    def request(
        self, step: JobFacts, attempt: int, threads: int, *, shares_files: bool
    ) -> JobRequest:
        job = step.native
        which = step.rule, dict(job.wildcards_dict), job.jobid
        on_site = self.invocation.remote and not step.local
        return JobRequest(*which, attempt, threads, _names_of_inputs(job), shares_files, on_site)

    def run(self, request: JobRequest) -> bool:
        """Run one job in this process, which is the job's own."""
        workflow, dag, run = self._workflow, self._dag, self._workflow.async_run
        logger.setLevel(logging.INFO)
        workflow.iocache.deactivate()
        workflow.storage_settings.keep_storage_local = True  # other jobs may be reading them
        with self._workdir.entered(), replaced(checkpoints.Checkpoint, get=_checkpoint_if_made):
            try:
                rule = workflow.get_rule(request.rule)
                group = workflow.group_settings.local_groupid
                new = dag.job_factory.new(rule, dag, request.wildcards, update=True, groupid=group)
                job = run(new)
                while job.has_unfinished_queue_input():
                    time.sleep(0.2)
                    job = run(job.updated())
                dag.dependencies[job].clear()
                dag._jobid[job] = request.number
                if request.inputs not in ("", _names_of_inputs(job)):
                    print("The Snakefile now gives this job other inputs than it was planned with.")
                    return False
                with self._sources_served():
                    self._execute(job, request)
            except Exception as error:
                print(exceptions.format_exception_to_string(error, workflow.linemaps))
                return False
        return True

    def _execute(self, job: Any, request: JobRequest) -> None:
        dag, run = self._dag, self._workflow.async_run
        if any(path.is_storage for path in job.input):
            with exclusively(f"{STAND_INS}/retrieving"):
                run(dag.retrieve_storage_inputs([job], also_missing_internal=True))
        self._set_attempt(job, request.attempt, request.threads)
        dag.update_container_imgs()
        dag.update_conda_envs()
        # The worker has made the pipes. It protects outputs, and sets a failed job's aside.
        dag.handle_protected = lambda _: None
        prepare, cleanup, outputs = job.prepare, job.cleanup, job.output
        ours = [path for path in outputs if not is_hidden(path)]

        async def prepare_but_pipes() -> None:
            with replaced(job, output=[path for path in outputs if not is_flagged(path, "pipe")]):
                await prepare()

        job.prepare, job.cleanup = prepare_but_pipes, lambda spared: cleanup([*spared, *ours])
        try:
            local.run_wrapper(*self._executor.job_args_and_prepare(job))
            run(job.postprocess(check_output_mtime=False))
        except BaseException:
            run(job.postprocess(error=True))
            raise
        if any(map(is_hidden, job.products())):
            write_stand_in(job)

    def start(self) -> None:
        self._settle()
        self._started = True
        with self._inside():
            self._deploy()

    def handle(self, moment: str) -> None:
        workflow = self._workflow
        handler, logs = getattr(workflow, _MOMENTS[moment]), workflow.logger_manager
        if handler.__name__ == "<lambda>" or workflow.execution_settings.no_hooks:
            return
        with self._inside():
            if not logs.get_logfile():
                logs.settings.enable_file_logging = True
                logs.setup_logfile()
                with open(logs.get_logfile()[0], "a") as log:
                    log.write("Jobyard ran this. See `jobyard status` and `jobyard logs`.\n")
            sys.stdout.flush()
            with replaced(logger, level=logging.INFO):
                handler(logs.get_logfile())


def _intercepted(call: Callable[[], object]) -> tuple[str | None, str]:
    """The shell and the command that a call of Snakemake's would start."""
    processes = SimpleNamespace(Popen=intercept)
    with replaced(SHELL, sp=processes, MAX_ARG_LEN=math.inf, os=_WithoutEnvironment()):
        try:
            call()
        except Intercepted as stop:
            (command,), keywords = stop.args
        except exceptions.RuleException as error:  # its text would be a traceback
            raise (error.__context__ or error) from None
    return keywords.get("executable"), command


class _WithoutEnvironment:
    """`os` for a `shell` that starts nothing, and so need not copy the environment."""

    environ: Final[dict[str, str]] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(os, name)


_get_checkpoint: Final = checkpoints.Checkpoint.get


def _checkpoint_if_made(checkpoint: Any, **wildcards: object) -> Any:
    """Stand in for `Checkpoint.get`.

    A job starts only after its checkpoints, so in its own process they are all done.
    """
    if checkpoint.rule.wildcard_names <= wildcards.keys():
        checkpoint.checkpoints.created_output.update(checkpoint.rule.expand_output(wildcards)[0])
    return _get_checkpoint(checkpoint, **wildcards)


@cache
def _depends_on_node(rule: Any) -> bool:
    """Whether its command holds values that may differ, or be unknown, where it is submitted."""
    arguments = (inspect.signature(value).parameters for value in rule.params if callable(value))
    if "tmpdir" in rule.shellcmd or "$" in str(rule.resources.get("tmpdir").raw):
        return True
    return any({"input", "resources"} & set(one) for one in arguments)


@cache
def _may_read_inputs(rule: Any) -> bool:
    """Whether the rule may read its inputs to work out its command."""
    _, resources = rule.ruleinfo.resources or ((), {})
    functions = any(map(callable, (*rule.params, rule.ruleinfo.threads, *resources.values())))
    return functions or "{resources" in (rule.shellcmd or "")


def _names_of_inputs(job: Any) -> str:
    """A digest of the names of those inputs that are called the same on every node."""
    names = sorted({str(one) for one in job.input if not one.is_storage and not os.path.isabs(one)})
    return hashlib.sha256(ascii(names).encode()).hexdigest()[:16]


@cache
def _bash() -> str | None:
    return shutil.which("bash")
