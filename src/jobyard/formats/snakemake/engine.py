"""Every use of Snakemake, most of whose interface is unpublished. `load` checks its version."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import inspect
import io
import logging
import math
import os
import shutil
import sys
import tempfile
import time
import tokenize
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from functools import cache
from itertools import chain
from types import SimpleNamespace
from typing import Any, Final

from snakemake import api, checkpoints, cli, common, exceptions
from snakemake import parser as syntax
from snakemake.common.configfile import load_configfile
from snakemake.executors import local
from snakemake.io import get_flag_value, is_flagged
from snakemake.logging import logger
from snakemake.resources import Resources
from snakemake.settings.types import DeploymentMethod, RerunTrigger

from jobyard.formats.snakemake import UnknownTarget
from jobyard.formats.snakemake.facts import TIMESTAMP, Invocation, Shell, Step, Ticket
from jobyard.formats.snakemake.options import refuse_unhonoured
from jobyard.formats.snakemake.workdir import Workdir, turn
from jobyard.formats.text import read_text
from jobyard.formats.user_code import blame, short_path
from jobyard.model.errors import JobyardError
from jobyard.model.files import DIRECTORY, PIPE, PROTECTED, TEMP
from jobyard.worker.observe import LARGEST_HASHED

_SHELL: Final = sys.modules["snakemake.shell"]
_MARKS: Final = {"temp": TEMP, "directory": DIRECTORY, "protected": PROTECTED, "pipe": PIPE}
_MOMENTS: Final = {"start": "_onstart", "success": "_onsuccess", "failure": "_onerror"}
_STAND_INS: Final = ".snakemake/jobyard"


class _Unmarked(syntax.Snakefile):  # type: ignore[misc]
    """A Snakefile's tokens, less the byte order mark that some editors write."""

    def __init__(self, *arguments: object, **keywords: object) -> None:
        super().__init__(*arguments, **keywords)
        lines = chain([self.file.readline().removeprefix("\ufeff")], self.file)
        self.tokens = tokenize.generate_tokens(lambda: next(lines, ""))


class _Intercepted(SystemExit):
    """Leaves Snakemake, which lets an exit through, where it would start something."""


class _Everything(set[Any]):
    def __contains__(self, item: object) -> bool:
        return True


@contextlib.contextmanager
def _replaced(owner: object, **values: object) -> Iterator[None]:
    before = {name: getattr(owner, name) for name in values}
    try:
        for name, value in values.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(owner, name, value)


def _intercept(*arguments: object, **keywords: object) -> None:
    raise _Intercepted(arguments, keywords)


def warm_up() -> None:
    """Load what Snakemake would only load on reading its first file."""
    cli.get_argument_parser()
    common.parse_uri("Snakefile")


class Snakefile:
    """A parsed Snakefile, with the settings that Snakemake's command line would give it."""

    def __init__(self, invocation: Invocation) -> None:
        self._invocation = invocation
        self._api: Any = None
        environment = dict(os.environ)
        self._workdir = Workdir()
        with self._inside(), contextlib.redirect_stdout(sys.stderr):
            self._parse()
            self._workdir.note()
        self._variables = dict(os.environ.items() - environment.items())
        self._dag = self._workflow.dag
        self._fixed_resources: dict[Any, Any] = {}
        self._first: set[Any] = set()  # the jobs that were known before any checkpoint
        self._started = self._has_grown = False
        self._has_updates = any(
            is_flagged(path, "update") for rule in self._workflow.rules for path in rule.output
        )

    def _parse(self) -> None:
        parser, arguments = self._read_arguments()
        snakefile = self

        class Api(api.SnakemakeApi):  # type: ignore[misc]
            def __post_init__(self) -> None:
                self.output_settings.enable_file_logging = False
                self.output_settings.log_level_override = logging.WARNING
                super().__post_init__()
                snakefile._api = self

            def __exit__(self, *_: object) -> None:
                """The workflow stays in use."""

            def print_exception(self, error: Exception) -> None:
                raise error

        for path in map(str, arguments.configfile or ()):  # Snakemake would not say which is bad
            with self._inside(short_path(path)):
                read_text(path)
                load_configfile(path)
        config = _config(arguments.config, self._invocation.settings)
        try:
            with (
                _replaced(cli, SnakemakeApi=Api, parse_config=lambda _: config),
                _replaced(syntax, Snakefile=_Unmarked),
                _replaced(api.DAGApi, execute_workflow=_intercept),
            ):
                cli.args_to_api(arguments, parser)
        except _Intercepted as stop:
            (dag_api,), settings = stop.args
        self._workflow = workflow = dag_api.workflow_api._workflow
        for kind in "execution", "remote_execution", "scheduling", "group":
            setattr(workflow, f"{kind}_settings", settings[f"{kind}_settings"])
        workflow.register_envvars(*arguments.envvars)
        _SHELL.shell.conda_block_conflicting_envvars = (
            not arguments.conda_not_block_search_path_envvars
        )
        workflow._prepare_dag(
            forceall=arguments.forceall,
            ignore_incomplete=arguments.ignore_incomplete,
            lock_warn_only=False,
            nolock=True,
            shadow_prefix=arguments.shadow_prefix,
        )

    def _read_arguments(self) -> tuple[Any, Any]:
        invocation = self._invocation
        try:
            with contextlib.redirect_stderr(io.StringIO()) as said:
                parser, arguments = cli.parse_args(
                    [f"--snakefile={invocation.file}", *invocation.arguments]
                )
        except SystemExit:
            problem = said.getvalue().strip().rpartition("error: ")[2] or "it would only print"
            remedy = "Correct --snakemake or the profile."
            raise JobyardError(f"Snakemake refuses its options: {problem}", remedy) from None
        self._profiles = list(map(os.path.abspath, parser._default_config_files))
        defaults = vars(cli.get_argument_parser().parse_args([]))
        self.given: dict[str, Any] = {
            name: value
            for name, value in vars(arguments).items()
            if value != defaults[name] and not isinstance(value, type(dataclasses.MISSING))
        }
        flags = {one.dest: max(one.option_strings or [""], key=len) for one in parser._actions}
        refuse_unhonoured(self.given, flags, invocation.file)
        if invocation.remote:
            arguments.jobs = None  # Snakemake would take it for a number of cores
            arguments.default_resources = arguments.default_resources or Resources.default("full")
        arguments.cores = arguments.cores or arguments.jobs or invocation.cores
        arguments.rerun_incomplete = True
        return parser, arguments

    @contextlib.contextmanager
    def _inside(self, place: str = "") -> Iterator[None]:
        """Snakemake works in its `workdir`, and its errors become ours."""
        try:
            with self._workdir.entered():
                yield
        except JobyardError as error:
            raise error.at(place or self._invocation.file) from None
        except (Exception, SystemExit) as error:
            raise self._explained(error, place or self._invocation.file) from error

    def _explained(self, error: BaseException, place: str) -> JobyardError:
        workflow = self._api and self._api._workflow_api and self._api._workflow_api._workflow_store
        linemaps = workflow.linemaps if workflow else {}
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        line, file = exceptions.get_exception_origin(error, linemaps) or (
            getattr(error, "lineno", None),
            getattr(error, "snakefile", None) or getattr(error, "filename", None),
        )
        if line and file:
            place = f"{short_path(str(file))}:{linemaps.get(file, {}).get(line, line)}"
        if isinstance(error, SyntaxError):
            return JobyardError(f"syntax error: {error.msg}", "Correct this line.", place)
        if not type(error).__module__.startswith("snakemake"):
            plain = blame(error, place)
            return JobyardError(plain.problem, plain.remedy, place)
        text = f"{type(error).__name__}: {str(error).strip()}".replace("\n", "\n  ")
        if isinstance(error, exceptions.MissingRuleException):
            return UnknownTarget(text, "Name a rule or an output.", place)
        return JobyardError(text, "", place)

    # The graph

    def steps(self) -> list[Step]:
        """Jobs behind a checkpoint stay provisional: Jobyard says whether it is up to date."""
        dag, run = self._dag, self._workflow.async_run
        dag._checked_needrun_jobs = _Everything()  # protection is checked for what Jobyard runs
        with self._inside(), contextlib.redirect_stdout(sys.stderr):
            run(dag.init())
            self._workflow.checkpoints.created_output.update(dag._evicted_checkpoint_outputs)
            run(dag.postprocess(update_needrun=False))
            self._workflow.iocache.deactivate()
            self._workflow.persistence.deactivate_cache()
            while dag.has_unfinished_queue_input_jobs():
                time.sleep(0.2)
                run(dag.update_queue_input_jobs())
            self._first = set(dag.jobs)
            return self._describe(dag.jobs)

    def unfold(self, step: Step, done: Container[str]) -> list[Step]:
        """The step as it now is, and then the new jobs that it needs. `done` has ids."""
        dag = self._dag
        with self._inside(step.place), contextlib.redirect_stdout(sys.stderr):
            job = self._current(step)
            passed = [
                one for one in dag.dependencies[job] if one.is_checkpoint and _id(one) in done
            ]
            self._workflow.checkpoints.created_output.update(*(one.output for one in passed))
            dag._finished.update(dag.bfs(dag.dependencies, *passed, stop=dag.finished))
            for waiting in {job}.union(*(dag.depending[one] for one in passed)):
                self._evaluate_again(waiting)
            if self._started or any(one.incomplete_input_expand for one in self._new_above(step)):
                self._settle()
            return self._describe(self._new_above(step))

    def _evaluate_again(self, job: Any) -> None:
        dag, run = self._dag, self._workflow.async_run
        created = self._workflow.checkpoints.created_output
        made = {path for paths in dag.dependencies[job].values() for path in paths}
        awaited = _awaited(job)
        if awaited and all(path in created or path not in made for path in awaited):
            created.update(awaited)
            if _awaited(new := run(job.updated())) == awaited:
                problem = f"the checkpoint that makes {awaited[0]} cannot be run"
                raise JobyardError(problem, "Provide its inputs.", self._place(job.rule))
            run(dag.replace_job(job, new, recursive=False))
            dag.update_jobids()
            dag._derived_targetfiles, self._has_grown = None, True

    def _new_above(self, step: Step) -> list[Any]:
        job, dag = self._current(step), self._dag
        return list(
            dag.bfs(dag.dependencies, job, stop=lambda one: one is not job and one in self._first)
        )

    def _settle(self) -> None:
        """This looks at the whole graph, so it is put off until something needs it."""
        if self._has_grown:
            self._has_grown = False
            with self._inside():
                self._workflow.async_run(self._dag.postprocess_after_update())
                if self._started:
                    self._deploy()

    def _must_run(self, job: Any) -> bool:
        self._settle()
        return bool(self._dag.needrun(job))

    def _current(self, step: Step) -> Any:
        job = step.native
        return self._dag.job_factory.cache[job.rule.name, *sorted(job.wildcards_dict.items())]

    def _describe(self, jobs: Iterable[Any]) -> list[Step]:
        early_readers: dict[str, list[Any]] = {}
        for job in self._dag.jobs if self._has_updates else ():
            for path in job.input:
                if is_flagged(path, "before_update"):
                    early_readers.setdefault(path, []).append(job)
        return [self._step(job, early_readers) for job in jobs]

    def _step(self, job: Any, early_readers: Mapping[str, list[Any]]) -> Step:
        dag, workflow, rule, outside = self._dag, self._workflow, job.rule, self._workdir.outside
        if job.is_service:
            remedy = "Start and stop the service in the rule that uses it."
            raise JobyardError("Jobyard cannot honour service()", remedy, self._place(rule))
        inputs = self._inputs(job)
        outputs = {}
        read = {path for paths in dag.depending[job].values() for path in paths} if job.log else ()
        for path in chain(job.products(include_logfiles=False), job.log):
            if _is_hidden(path):
                outputs[outside(self._stand_in(job))] = 0
            elif path not in job.log or path in read or path in dag.targetfiles:
                outputs[outside(path)] = self._marks(job, path)
        readers = [one for path in job.output for one in early_readers.get(path, ()) if one != job]
        overridden = workflow.group_settings.overwrite_groups.get(rule.name, rule._group)
        with _replaced(type(rule), group=overridden):
            group = rule.expand_group(job.wildcards_dict) if self._invocation.remote else None
        priority = dag._priority.get(job) or (0 if callable(rule.priority) else rule.priority)
        return Step(
            _id(job),
            rule.name,
            self._place(rule),
            tuple(inputs),
            tuple(outputs),
            tuple(outputs.values()),
            frozenset(path for path, ancient in inputs.items() if ancient),
            tuple(map(_id, readers)),
            math.ceil(min(priority, 2**31)),
            rule.restart_times or 0,
            str(group) if group and not _awaited(job) else "",
            self._is_local(rule),
            job.pipe_group is not None,
            rule.norun,
            (not outputs and not rule.norun)
            or workflow.rerun_triggers != RerunTrigger.all()
            or any(map(_is_hidden, chain(job.input, job.output))),
            rule.is_checkpoint,
            bool(_awaited(job)),
            job,
        )

    def _inputs(self, job: Any) -> dict[str, bool]:
        """Each with whether it is ancient."""
        made = {
            path: (maker, path)
            for maker, paths in self._dag.dependencies[job].items()
            for path in maker.products()  # only the maker's spelling has the flags
            if path in paths
        }
        inputs = {}
        for path in job.input:
            maker, output = made.get(path, (None, path))
            if _is_hidden(output):
                name = maker and self._stand_in(maker)
            elif original := get_flag_value(path, "sourcecache_entry"):
                name = os.path.exists(original) and original
            else:  # a file that Snakemake takes as it is must not tie this job to its maker
                name = (maker or path not in self._dag._seen_outputs) and path
            if name and (maker or os.path.exists(name)):
                inputs[self._workdir.outside(name)] = path.is_ancient
        return inputs

    def _marks(self, job: Any, path: Any) -> int:
        marks = sum(mark for flag, mark in _MARKS.items() if is_flagged(path, flag))
        return marks & ~TEMP if marks & TEMP and self._is_kept(job, path) else marks

    def _is_kept(self, job: Any, path: Any) -> bool:
        dag, workflow = self._dag, self._workflow
        if workflow.storage_settings.notemp or path in dag.derived_targetfiles:
            return True
        asked_for = job in dag.targetjobs and job.rule.name != workflow.default_target
        unread = not any(path in paths for paths in dag.depending[job].values())
        return bool(unread and (asked_for or job.is_checkpoint))

    def _stand_in(self, job: Any) -> str:
        """An output of ours in place of those that Jobyard must not move or cannot see."""
        path = _stand_in(job)
        if not os.path.exists(path) and not self._must_run(job):
            _write_stand_in(job)
        return path

    def _is_local(self, rule: Any) -> bool:
        return rule.name in self._workflow._localrules or rule.norun or rule.is_template_engine

    def _place(self, rule: Any) -> str:
        line = self._workflow.linemaps.get(rule.snakefile, {}).get(rule.lineno, rule.lineno)
        return f"{self._workdir.outside(str(rule.snakefile))}:{line}"

    def verdict(self, step: Step) -> str:
        """Why Snakemake would run it, or nothing."""
        self._settle()
        if not self._dag.needrun(job := self._current(step)):
            return ""
        reason = self._dag.reason(job)
        if reason.missing_output or reason.updated_input_run:
            return "it has never run" if not step.defers else "Snakemake would run it"
        return f"Snakemake would run it: {str(reason).rstrip('.') or 'its inputs change'}"

    def is_forced(self, step: Step) -> bool:
        asked = self.given.keys() & {"force", "forceall", "forcerun"}
        return bool(asked and self._dag.reason(step.native).forced)

    def recipe(self, step: Step) -> tuple[str, dict[str, str]]:
        """What Snakemake would rerun it for: its code, parameters and software."""
        job, persistence = step.native, self._workflow.persistence
        rule = job.rule
        if step.idle:
            return "", {}
        with self._inside(step.place):
            code, params = rule.shellcmd or rule.run_func_src or "", {}
            try:
                if rule.params:
                    job._params = job._non_derived_params = None
                    values = ", ".join(type(persistence)._params.__wrapped__(persistence, job))
                    params["params"] = values.replace(self._source_cache, "")
                if rule.script or rule.notebook:
                    code = self._script(job)
            except (exceptions.RuleException, exceptions.WorkflowError):
                params["params"] = "unknown"  # its inputs may be yet to come
            if self._has_software(job):
                self._settle()
                params["software"] = persistence._software_stack_hash(job)
        return code, params

    def _script(self, job: Any) -> str:
        source = job._path_to_source_file(job.rule.script or job.rule.notebook)
        name: str = source.get_path_or_uri(secret_free=True)
        return _digest(name) if os.path.isfile(name) else name

    @property
    def _source_cache(self) -> str:
        """A folder that lasts only as long as this process."""
        return str(self._workflow.sourcecache.runtime_cache_path)

    @property
    def limits(self) -> dict[str, int]:
        """The cores, and the resources that the options offer."""
        offered = self._workflow.global_resources.items()
        return {name: one.value for name, one in offered if isinstance(one.value, int)}

    def resources(self, step: Step, attempt: int) -> dict[str, Any]:
        """Threads are `_cores`."""
        with self._inside(step.place):
            return dict(self._set_attempt(step.native, attempt).items())

    def rules(self) -> list[tuple[str, str, bool]]:
        """The name and place of each, and whether it is local."""
        return [(one.name, self._place(one), self._is_local(one)) for one in self._workflow.rules]

    def rule_resources(self, name: str, wanted: Callable[[str], bool]) -> dict[str, Any]:
        """The `wanted` ones, worked out for no job in particular."""
        rule = self._workflow.get_rule(name)
        if not (names := set(filter(wanted, rule.resources.keys()))):
            return {}
        only = Resources({key: rule.resources[key] for key in names})
        only["_cores"] = 1
        with self._inside(self._place(rule)), _replaced(rule, resources=only):
            values = rule.expand_resources({}, type(rule.input)(), 1)
        return {key: value for key, value in values.items() if key in names}

    def _set_attempt(self, job: Any, attempt: int, threads: int = 0) -> Any:
        job.attempt = attempt
        if (fixed := self._fixed_resources.get(job.rule)) is not None:
            job._resources = fixed
        elif not self.resources_vary(job):
            self._fixed_resources[job.rule] = job.resources
        if threads and job.threads not in (0, threads):
            job._resources = type(job.resources)(
                fromdict=dict(job.resources.items()) | {"_cores": threads}
            )
        return job.resources

    def resources_vary(self, job: Any) -> bool:
        """Snakemake's default for `tmpdir` is a function too, but is the same for every job."""
        rule = job.rule
        evaluated = {name for name, one in rule.resources.items() if one.is_evaluable()}
        own = rule.ruleinfo.resources[1] if rule.ruleinfo.resources else {}
        is_set = "tmpdir" in own or self.given.keys() & {"default_resources", "set_resources"}
        return bool(evaluated if is_set else evaluated - {"tmpdir"})

    def _has_software(self, job: Any) -> bool:
        rule, methods = job.rule, self._workflow.deployment_settings.deployment_method
        return bool(methods) and any(DeploymentMethod[name] in methods for name in _software(rule))

    def unused_software(self) -> list[str]:
        """The deployment methods that rules could use, and that the options leave off."""
        methods = self._workflow.deployment_settings.deployment_method
        named = {name for rule in {job.rule for job in self._dag.jobs} for name in _software(rule)}
        return [] if methods else sorted(name.lower().replace("_", "-") for name in named)

    @property
    def is_locked(self) -> bool:
        with self._inside():
            return any(True for _ in self._workflow.persistence._read_locks())

    def sources(self) -> list[str]:
        """The files that reading the Snakefile again may need."""
        with self._inside():
            found = [one.get_path_or_uri(secret_free=True) for one in self._workflow.included]
            found += map(str, self._workflow.configfiles)
            for rule in self._workflow.rules:
                if script := rule.script or rule.notebook:
                    found.append(rule.basedir.join(str(script)).get_path_or_uri(secret_free=True))
            found = [*self._profiles, *map(os.path.abspath, found)]
        return list(map(self._workdir.outside, found))

    # Running a job

    def shell(self, step: Step, attempt: int, threads: int) -> Shell | None:
        """What Snakemake would start, unless the job needs more of it than a shell."""
        job, remote = step.native, self._invocation.remote and not step.local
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
            self._workdir.path or "",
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
            return not any(map(_is_hidden, job.output)) and not job.benchmark
        if not rule.is_shell or rule.shadow_depth or job.benchmark or self._has_software(job):
            return False
        if remote and _depends_on_node(rule):
            return False
        files = chain(job.input, job.output, job.log)
        return not any(_is_hidden(path) or is_flagged(path, "ensure") for path in files)

    def _shell_call(self, job: Any) -> tuple[str | None, str]:
        if job.rule.norun:
            return _bash(), ""
        _ = job.params  # they may use what is replaced below
        with _replaced(self._workflow, async_run=lambda preparation: preparation.close()):
            arguments = self._executor.job_args_and_prepare(job)
        processes = SimpleNamespace(Popen=_intercept)
        with _replaced(_SHELL, sp=processes, MAX_ARG_LEN=math.inf, os=_WithoutEnvironment()):
            try:
                local.run_wrapper(*arguments)
            except _Intercepted as stop:
                (command,), keywords = stop.args
            except exceptions.RuleException as error:  # its text would be a traceback
                raise (error.__context__ or error) from None
        return keywords.get("executable"), command

    @property
    def _executor(self) -> Any:
        executor = object.__new__(local.Executor)
        executor.workflow, executor.dag = self._workflow, self._dag
        return executor

    def body(self, step: Step) -> str:
        """As the Snakefile has it."""
        rule = step.native.rule
        for kind in "script", "notebook", "wrapper", "cwl", "template_engine":
            if value := getattr(rule, kind):
                return f"{kind}: {value}"
        return inspect.cleandoc(rule.shellcmd or "run: ...")

    def ticket(self, step: Step, attempt: int, threads: int) -> Ticket:
        job = step.native
        return Ticket(step.rule, dict(job.wildcards_dict), job.jobid, attempt, threads)

    def run(self, ticket: Ticket) -> bool:
        """Run one job in this process, which is the job's own."""
        workflow, dag, run = self._workflow, self._dag, self._workflow.async_run
        logger.setLevel(logging.INFO)
        workflow.iocache.deactivate()
        workflow.storage_settings.keep_storage_local = True  # other jobs may be reading them
        with self._workdir.entered(), _replaced(checkpoints.Checkpoint, get=_checkpoint_if_made):
            try:
                rule = workflow.get_rule(ticket.rule)
                group = workflow.group_settings.local_groupid
                new = dag.job_factory.new(rule, dag, ticket.wildcards, update=True, groupid=group)
                job = run(new)
                while job.has_unfinished_queue_input():
                    time.sleep(0.2)
                    job = run(job.updated())
                dag.dependencies[job].clear()
                dag._jobid[job] = ticket.number
                self._execute(job, ticket)
            except Exception as error:
                print(exceptions.format_exception_to_string(error, workflow.linemaps))
                return False
        return True

    def _execute(self, job: Any, ticket: Ticket) -> None:
        dag, run = self._dag, self._workflow.async_run
        if any(path.is_storage for path in job.input):
            with turn(f"{_STAND_INS}/retrieving"):
                run(dag.retrieve_storage_inputs([job], also_missing_internal=True))
        self._set_attempt(job, ticket.attempt, ticket.threads)
        dag.update_container_imgs()
        dag.update_conda_envs()
        # The worker has made the pipes, and sets a failed job's outputs aside.
        prepare, cleanup, outputs = job.prepare, job.cleanup, job.output
        ours = [path for path in outputs if not _is_hidden(path)]

        async def prepare_but_pipes() -> None:
            with _replaced(job, output=[path for path in outputs if not is_flagged(path, "pipe")]):
                await prepare()

        job.prepare, job.cleanup = prepare_but_pipes, lambda spared: cleanup([*spared, *ours])
        try:
            local.run_wrapper(*self._executor.job_args_and_prepare(job))
            run(job.postprocess(check_output_mtime=False))
        except BaseException:
            run(job.postprocess(error=True))
            raise
        if any(map(_is_hidden, job.products())):
            _write_stand_in(job)

    # Before and after a run

    def start(self) -> None:
        self._settle()
        self._started = True
        with self._inside():
            self._deploy()

    def _deploy(self) -> None:
        methods = self._workflow.deployment_settings.deployment_method
        if DeploymentMethod.APPTAINER in methods:
            self._dag.pull_container_imgs()
        if DeploymentMethod.CONDA in methods:
            self._dag.create_conda_envs()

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
            with _replaced(logger, level=logging.INFO):
                handler(logs.get_logfile())

    def conclude(self, done: Iterable[Step]) -> None:
        """Leave the folder as Snakemake would, so that it finds these jobs up to date."""
        dag, run = self._dag, self._workflow.async_run
        jobs = {self._current(step) for step in done}
        with self._inside():
            self._settle()
            self._workflow.persistence.deactivate_cache()
            ordered = [job for level in dag.toposorted() for job in level if job in jobs]
            run(self._record([*jobs.difference(ordered), *ordered]))
            if jobs.issuperset(dag.jobs) and "keep_storage_local_copies" not in self.given:
                run(dag.cleanup_storage_objects())
            if self._started:
                with contextlib.suppress(OSError):
                    dag.cleanup_workdir()

    async def _record(self, jobs: list[Any]) -> None:
        dag, persistence, done = self._dag, self._workflow.persistence, set(jobs)
        type(persistence)._params.cache_clear()
        times: dict[str, float] = {}  # of absent outputs, as their inputs imply
        for job in jobs:
            if not job.output:
                continue
            inputs = [path for path in job.input if not path.is_ancient and not path.is_storage]
            if job.rule.script or job.rule.notebook:
                source = job._path_to_source_file(job.rule.script or job.rule.notebook)
                inputs.append(source.get_path_or_uri(secret_free=True))
            newest = max((times.get(path) or _modified(path) for path in inputs), default=0.0)
            changed = dag.needrun(job)
            for path in job.products(include_logfiles=False):
                if path.is_storage:
                    if self._marks(job, path) & TEMP and done.issuperset(dag.depending[job]):
                        await path.remove(remove_non_empty_dir=True)
                elif not os.path.exists(path):
                    times[path] = newest
                elif (await path.mtime()).local() < newest and _may_touch(path):
                    with contextlib.suppress(OSError):
                        path.touch((moment := max(newest, time.time()), moment))
            if changed or not await self._is_recorded(job):
                job._params = job._non_derived_params = None
                try:
                    await persistence.finished(job)
                except (exceptions.RuleException, exceptions.WorkflowError):
                    persistence.cleanup(job)  # its parameters need a file that has been deleted

    async def _is_recorded(self, job: Any) -> bool:
        path = job.output[0]
        if not (record := self._workflow.persistence.metadata(path)):
            return False
        return not os.path.exists(path) or record.endtime == (await path.mtime()).local_or_storage()


class _WithoutEnvironment:
    """`os` for a `shell` that starts nothing, and so need not copy the environment."""

    environ: Final[dict[str, str]] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(os, name)


def _config(entries: list[str] | None, settings: Iterable[str]) -> dict[str, Any]:
    """Values are typed as by Snakemake's --config, and dots in a name nest."""
    config: dict[str, Any] = cli.parse_config(entries)
    for setting in settings:
        key, _, text = setting.partition("=")
        value = cli.parse_config([f"value={text}"])["value"]
        for part in reversed(key.strip().split(".")):
            value = {part: value}
        cli.update_config(config, value)
    return config


_get_checkpoint: Final = checkpoints.Checkpoint.get


def _checkpoint_if_made(checkpoint: Any, **wildcards: object) -> Any:
    """A job starts only after its checkpoints, so in its own process they are all done."""
    if checkpoint.rule.wildcard_names <= wildcards.keys():
        checkpoint.checkpoints.created_output.update(checkpoint.rule.expand_output(wildcards)[0])
    return _get_checkpoint(checkpoint, **wildcards)


def _id(job: Any) -> str:
    if not (values := job.wildcards_dict):
        return str(job.rule.name)
    comma = "\\," if len(values) > 1 else ","
    pairs = (f"{name}={str(values[name]).replace(',', comma)}" for name in _wildcards(job.rule))
    return f"{job.rule.name}[{','.join(pairs)}]"


@cache
def _wildcards(rule: Any) -> list[str]:
    pattern = str(rule.get_some_product())
    return sorted(rule.wildcard_names, key=lambda name: (pattern.find("{" + name), name))


@cache
def _depends_on_node(rule: Any) -> bool:
    """Its command holds values that may be different, or not yet known, where it is submitted."""
    arguments = (inspect.signature(value).parameters for value in rule.params if callable(value))
    return "tmpdir" in rule.shellcmd or any({"input", "resources"} & set(one) for one in arguments)


@cache
def _may_read_inputs(rule: Any) -> bool:
    """To work out its command."""
    _, resources = rule.ruleinfo.resources or ((), {})
    functions = any(map(callable, (*rule.params, rule.ruleinfo.threads, *resources.values())))
    return functions or "{resources" in (rule.shellcmd or "")


def _software(rule: Any) -> tuple[str, ...]:
    directives = {
        "CONDA": rule.conda_env,
        "APPTAINER": rule.container_img,
        "ENV_MODULES": rule.env_modules,
    }
    return tuple(name for name, value in directives.items() if value)


def _awaited(job: Any) -> list[Any]:
    return [path for path in job.input if is_flagged(path, "checkpoint_target")]


def _is_hidden(path: Any) -> bool:
    flags = path.flags
    in_place = flags and (flags.get("update") or flags.get("before_update") or path.is_storage)
    return bool(in_place or path == os.devnull)


def _stand_in(job: Any) -> str:
    return f"{_STAND_INS}/{job.rule.name}-{hashlib.sha256(_id(job).encode()).hexdigest()[:16]}"


def _write_stand_in(job: Any) -> None:
    os.makedirs(_STAND_INS, exist_ok=True)
    with open(_stand_in(job), "w") as file:
        file.write(f"{time.time_ns()}\n")


def _modified(path: str) -> float:
    """As Snakemake sees an input: a link is as new as itself or its target."""
    try:
        stamp = f"{path}/{TIMESTAMP}"
        time = os.stat(stamp if os.path.exists(stamp) else path).st_mtime
        return max(time, os.lstat(path).st_mtime) if os.path.islink(path) else time
    except OSError:
        return 0.0


def _may_touch(path: str) -> bool:
    """Jobyard knows a very large file by its time, and would take it for changed."""
    return os.lstat(path).st_size <= LARGEST_HASHED


def _digest(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@cache
def _bash() -> str | None:
    return shutil.which("bash")
