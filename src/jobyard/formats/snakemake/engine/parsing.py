"""Have Snakemake read a Snakefile, and put its errors into Jobyard's words."""

from __future__ import annotations

import contextlib
import io
import logging
import os
import sys
import tokenize
import traceback
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from msgspec import structs
from snakemake import api, cli, common, exceptions, jobs, sourcecache
from snakemake import parser as syntax
from snakemake import workflow as workflows
from snakemake.common.configfile import load_configfile
from snakemake.io import is_flagged
from snakemake.logging import logger
from snakemake.resources import Resources
from snakemake.settings.types import SharedFSUsage

from jobyard.formats.snakemake import UnknownTarget
from jobyard.formats.snakemake.engine.arguments import flags_of, given_options, parse_arguments
from jobyard.formats.snakemake.engine.patching import SHELL, Intercepted, intercept, replaced
from jobyard.formats.snakemake.facts import Invocation, JobFacts
from jobyard.formats.snakemake.options import refuse_unhonoured, site_of
from jobyard.formats.snakemake.set_resources import translate
from jobyard.formats.snakemake.snapshot import PlannedFiles
from jobyard.formats.snakemake.workdir import Workdir
from jobyard.formats.user_code import blame, short_path
from jobyard.model.errors import JobyardError
from jobyard.model.job import LOCAL
from jobyard.model.pattern import fixed_folder
from jobyard.system.text import read_text


class _Unmarked(syntax.Snakefile):  # type: ignore[misc]
    """A Snakefile's tokens, less the byte order mark that some editors write."""

    def __init__(self, *arguments: object, **keywords: object) -> None:
        super().__init__(*arguments, **keywords)
        lines = chain([self.file.readline().removeprefix("\ufeff")], self.file)
        self.tokens = tokenize.generate_tokens(lambda: next(lines, ""))


def warm_up() -> None:
    """Load what Snakemake would only load on reading its first file."""
    cli.get_argument_parser()
    common.parse_uri("Snakefile")


class ParsedSnakefile:
    """A parsed Snakefile, with the settings that Snakemake's command line would give it."""

    def __init__(
        self,
        invocation: Invocation,
        files: Mapping[str, bytes] | None = None,
        *,
        on_site: bool = False,
    ) -> None:
        """Read it. The `files`, from `snapshot`, stand in for those that are there now."""
        self.invocation = invocation
        self._snapshot = PlannedFiles(files)
        self._code: dict[str, str] = {}  # each of its files, as Snakemake turns it into Python
        self._api: Any = None
        environment = dict(os.environ)
        self._workdir = Workdir()
        with self._inside(), contextlib.redirect_stdout(sys.stderr):
            with self._snapshot.serving(), self._sources_served():
                self._parse(on_site)
            self._workdir.note()
        self._variables = dict(os.environ.items() - environment.items())
        self._dag = self._workflow.dag
        self._fixed_resources: dict[Any, Any] = {}
        self._first: set[Any] = set()  # the jobs that were known before any checkpoint
        self._started = self._has_grown = False
        self._has_updates = any(
            is_flagged(path, "update") for rule in self._workflow.rules for path in rule.output
        )

    def _parse(self, on_site: bool) -> None:
        parser, arguments = self._read_arguments(on_site)
        snakefile = self

        class Api(api.SnakemakeApi):  # type: ignore[misc]
            def __post_init__(self) -> None:
                self.output_settings.enable_file_logging = False
                self.output_settings.log_level_override = logging.WARNING
                logger.addFilter(_is_true_here)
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
        config = _config(arguments.config, self.invocation.settings)
        try:
            with (
                replaced(cli, SnakemakeApi=Api, parse_config=lambda _: config),
                replaced(syntax, Snakefile=_Unmarked),
                replaced(workflows, parse=self._translate),
                replaced(api.DAGApi, execute_workflow=intercept),
            ):
                cli.args_to_api(arguments, parser)
        except Intercepted as stop:
            (dag_api,), settings = stop.args
        self._workflow = workflow = dag_api.workflow_api._workflow
        for kind in "execution", "remote_execution", "scheduling", "group":
            setattr(workflow, f"{kind}_settings", settings[f"{kind}_settings"])
        workflow.register_envvars(*arguments.envvars)
        SHELL.shell.conda_block_conflicting_envvars = (
            not arguments.conda_not_block_search_path_envvars
        )
        workflow._prepare_dag(
            forceall=arguments.forceall,
            ignore_incomplete=arguments.ignore_incomplete,
            lock_warn_only=False,
            nolock=True,
            shadow_prefix=arguments.shadow_prefix,
        )
        # What we record then starts after it ends, by which `has_made` tells it from Snakemake's.
        workflow.persistence._get_recorded_starttime = lambda _: None

    def _translate(self, source: Any, *arguments: Any, **keywords: Any) -> tuple[str, int]:
        self._snapshot.read(name := source.get_path_or_uri(secret_free=True))
        try:
            self._code[name], rules = syntax.parse(source, *arguments, **keywords)
        except IndentationError as error:  # the tokenizer's errors name no file
            raise SyntaxError(error.msg, (name, error.lineno, 0, "")) from None
        except tokenize.TokenError as error:
            raise SyntaxError(error.args[0], (name, error.args[1][0], 0, "")) from None
        return self._code[name], rules

    def _sources_served(self) -> contextlib.AbstractContextManager[None]:
        """Have Snakemake take Snakefiles and scripts from the snapshot."""
        snapshot, usual = self._snapshot, sourcecache.SourceCache._open

        def open_source(cache: Any, source: Any, mode: str, encoding: str | None = None) -> Any:
            if mode == "rb" and snapshot.has(name := source.get_path_or_uri(secret_free=True)):
                return io.BytesIO(snapshot.read(name) or b"")
            return usual(cache, source, mode, encoding)

        return replaced(sourcecache.SourceCache, _open=open_source)

    def snapshot(self, step: JobFacts) -> dict[str, bytes]:
        """The files that a job needs to read the Snakefile again, as they were when planned."""
        with self._inside(step.place):
            sources = {self._snapshot.name(self._script(step.native) or ".")}
        return self._snapshot.files(sources | set(map(self._snapshot.name, self.sources())))

    def script_of(self, step: JobFacts) -> str:
        with self._inside(step.place):
            return self._script(step.native)

    def _script(self, job: Any) -> str:
        """The path or URL of a job's script, if it has one. A file is kept in the snapshot."""
        if not (script := job.rule.script or job.rule.notebook):
            return ""
        name: str = job._path_to_source_file(script).get_path_or_uri(secret_free=True)
        self._snapshot.read(name)
        return name

    def _read_arguments(self, on_site: bool) -> tuple[Any, Any]:
        invocation = self.invocation
        words = f"--snakefile={invocation.file}", *invocation.arguments
        parser, arguments = parse_arguments(words)
        self._profiles = list(map(os.path.abspath, parser._default_config_files))
        self.given, self.flags = given_options(arguments), flags_of(parser)
        refuse_unhonoured(self.given, self.flags, invocation.file)
        executor, arguments.executor = arguments.executor or "local", None
        self.site = site_of(executor, has_site=invocation.has_site)
        if self.site not in ("", LOCAL):
            invocation = self.invocation = structs.replace(invocation, remote=True, cores=None)
        self.most_jobs: int = arguments.jobs or 0
        if invocation.remote:
            arguments.default_resources = arguments.default_resources or Resources.default("full")
        elif executor == "local" and not arguments.cores:  # then --jobs is another name for it
            arguments.cores, self.most_jobs = arguments.jobs, 0
        arguments.cores, arguments.jobs = arguments.cores or invocation.cores, None
        if on_site and (prefix := self.given.get("remote_job_local_storage_prefix")):
            arguments.local_storage_prefix = Path(os.path.expandvars(prefix))
        arguments.shared_fs_usage = SharedFSUsage.all()  # each job fetches and stores its own files
        arguments.rerun_incomplete = True
        threads, resources = translate(invocation.set_resources, on_site=invocation.remote)
        # These add to a profile's.
        arguments.set_threads = arguments.set_threads | cli.parse_set_threads(threads)
        for rule, own in cli.parse_set_resources(resources).items():
            arguments.set_resources.setdefault(rule, own).update(own)
        return parser, arguments

    @contextlib.contextmanager
    def _inside(self, place: str = "") -> Iterator[None]:
        """Snakemake works in its `workdir`, and its errors become ours."""
        try:
            with self._workdir.entered():
                yield
        except JobyardError as error:
            raise error.at(place or self.invocation.file) from None
        except (Exception, SystemExit) as error:
            raise self._explained(error, place or self.invocation.file) from error

    def _explained(self, error: BaseException, place: str) -> JobyardError:
        workflow = self._api and self._api._workflow_api and self._api._workflow_api._workflow_store
        linemaps = workflow.linemaps if workflow else {}
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        line, file = exceptions.get_exception_origin(error, linemaps) or (
            getattr(error, "lineno", None),
            getattr(error, "snakefile", None) or getattr(error, "filename", None),
        )
        if isinstance(error, SyntaxError) and error.filename:  # its traceback ends at the include
            line, file = error.lineno, error.filename
            linemaps = linemaps if file in self._code else {}  # or the line is the file's own
        if line and file:
            place = f"{short_path(str(file))}:{linemaps.get(file, {}).get(line, line)}"
        elif job := _job_at_fault(error):
            place = self._place(job.rule)
        if isinstance(error, SyntaxError):
            return JobyardError(f"syntax error: {error.msg}", "Correct this line.", place)
        if not type(error).__module__.startswith("snakemake"):
            plain = blame(error, place)
            return JobyardError(plain.problem, plain.remedy, place)
        text = f"{type(error).__name__}: {str(error).strip()}".replace("\n", "\n  ")
        if isinstance(error, exceptions.MissingRuleException):
            return UnknownTarget(text, "Name a rule or an output.", place)
        return JobyardError(text, "", place)

    def _is_local(self, rule: Any) -> bool:
        return rule.name in self._workflow._localrules or rule.norun or rule.is_template_engine

    def _place(self, rule: Any) -> str:
        line = self._workflow.linemaps.get(rule.snakefile, {}).get(rule.lineno, rule.lineno)
        return f"{self._workdir.outside(str(rule.snakefile))}:{line}"

    @property
    def _source_cache(self) -> str:
        """A folder that lasts only as long as this process."""
        return str(self._workflow.sourcecache.runtime_cache_path)

    @property
    def folder(self) -> str:
        """The folder in which its jobs run, as a path from the project's."""
        return self._workdir.path or ""

    @property
    def limits(self) -> dict[str, int]:
        """The cores, and the resources that the options offer."""
        offered = self._workflow.global_resources.items()
        return {name: one.value for name, one in offered if isinstance(one.value, int)}

    def rules(self) -> list[tuple[str, str, bool]]:
        """The name and place of each rule, and whether it is local."""
        return [(one.name, self._place(one), self._is_local(one)) for one in self._workflow.rules]

    def output_folders(self, name: str) -> tuple[str, ...]:
        starts = (str(path).partition("{")[0] for path in self._workflow.get_rule(name).output)
        return tuple(self._workdir.outside(fixed_folder(start)) for start in starts)

    def config_of_files(self) -> dict[str, Any]:
        config: dict[str, Any] = {}
        with self._inside():
            for path in filter(os.path.isfile, self._workflow.configfiles):
                cli.update_config(config, load_configfile(path))
        return config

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


def _job_at_fault(error: BaseException) -> Any:
    """The job that Snakemake was working on when it raised an error, if any."""
    frames = [frame.f_locals for frame, _ in traceback.walk_tb(error.__traceback__)]
    values = (names.get(name) for names in reversed(frames) for name in ("self", "job"))
    return next((one for one in values if isinstance(one, jobs.Job)), None)


def _config(entries: list[str] | None, settings: Iterable[str]) -> dict[str, Any]:
    """Read the config values.

    Values are typed as by Snakemake's --config, and dots in a name nest.
    """
    try:
        config: dict[str, Any] = cli.parse_config(entries)
    except ValueError as error:
        raise JobyardError(f"Snakemake refuses --config: {error}", "Use --set KEY=VALUE.") from None
    for setting in settings:
        key, _, text = setting.partition("=")
        value = cli.parse_config([f"value={text}"])["value"]
        for part in reversed(key.strip().split(".")):
            value = {part: value}
        cli.update_config(config, value)
    return config


def _is_true_here(record: logging.LogRecord) -> bool:
    """Drop Snakemake's advice to give `--cache`: it cannot see that of Jobyard."""
    return "eligible for caching" not in str(record.msg)
