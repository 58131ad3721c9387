"""The keywords of `wf.rule` and `wf.job`, as users write them."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Final

from jobyard.config import policy, resources
from jobyard.config.lists import flatten
from jobyard.formats.path_list import PathList
from jobyard.model.errors import JobyardError, suggest
from jobyard.model.job import LOCAL

BUFFER_KEYWORDS: Final = frozenset(
    {"scratch", "pool", "stage_in", "stage_out", "save"}
    | {"buffers", "create_buffers", "destroy_buffers"}
)
SOFTWARE: Final = ("env", "modules", "conda", "container")
KEYWORDS: Final = frozenset(
    {"input", "output", "shell", "params", "constraints", "after", "priority", "resources"}
    | {"cache", "log", "decides", "group", "record", "site", "local", *SOFTWARE, *BUFFER_KEYWORDS}
    | {*resources.READERS, *policy.READERS}
)
ELSEWHERE: Final = {
    "threads": "cores",
    "cpus": "cores",
    "mem": "memory",
    "mem_mb": "memory",
    "runtime": "time",
    "walltime": "time",
    "command": "shell",
    "cmd": "shell",
    "depends_on": "after",
    "request_cpus": "cores",
    "request_memory": "memory",
    "request_gpus": "gpus",
    "envmodules": "modules",
    "environment": "env",
    "image": "container",
    "singularity": "container",
    "wildcard_constraints": "constraints",
}


def check_keywords(settings: Mapping[str, object]) -> None:
    for keyword in settings:
        if keyword not in KEYWORDS:
            remedy = suggest(ELSEWHERE.get(keyword, keyword), sorted(KEYWORDS))
            raise JobyardError(f"'{keyword}' is not a keyword of a rule", remedy)


def wildcards_of(outputs: PathList, *, explicit: bool) -> tuple[str, ...]:
    if outputs.has_functions:
        raise JobyardError("an output cannot be a function", "Give a path or a pattern.")
    texts = [getattr(item, "text", item) for item in outputs.items]
    if len(set(texts)) < len(texts):
        raise JobyardError("an output is listed twice", "List each once.")
    for path in texts:
        if path in (".", "/") or path.rpartition("/")[2] == "..":
            raise JobyardError(f"'{path}' cannot be an output", "Name something inside it.")
    if not (patterns := outputs.patterns):
        return ()
    first = patterns[0]
    if explicit:
        raise JobyardError(
            f"the output '{first.text}' of an explicit job has a wildcard",
            "Use wf.rule, or double the braces.",
        )
    for item, text in zip(outputs.items, texts, strict=True):
        if set(getattr(item, "names", ())) != set(first.names):
            raise JobyardError(
                f"the outputs '{first.text}' and '{text}' have different wildcards, "
                "so several jobs would write one file",
                "Use the same wildcards in every output.",
            )
    return first.names


def read_logs(value: object, wildcards: tuple[str, ...]) -> PathList:
    logs = PathList(value)
    if logs.has_functions or any(logs.marks):
        raise JobyardError("a log cannot be a function, or be marked", "Give a path or a pattern.")
    for item in logs.items:
        if "://" in (text := getattr(item, "text", item)):
            raise JobyardError("a log cannot be a URL", "Give a path.")
        if lacking := [name for name in wildcards if name not in getattr(item, "names", ())]:
            problem = f"the log '{text}' lacks {{{lacking[0]}}}, so several jobs would write it"
            raise JobyardError(problem, "Use the wildcards of the output.")
    return logs


def matchers_of(
    outputs: PathList, wildcards: tuple[str, ...], constraints: object
) -> tuple[re.Pattern[str], ...]:
    if not wildcards:
        raise JobyardError("there are constraints, but no wildcards", "Remove them.")
    if not isinstance(constraints, Mapping | None):
        raise JobyardError("constraints must be a dict", r'Write it like {"lane": r"\d+"}.')
    allowed = {}
    for name, regex in (constraints or {}).items():
        if name not in wildcards:
            raise JobyardError(f"'{name}' is not a wildcard", suggest(str(name), wildcards))
        if not isinstance(regex, str | re.Pattern):
            problem = f"the constraint on '{name}' is not a regular expression"
            raise JobyardError(problem, r'Write it like r"\d+" or "left|right".')
        allowed[name] = regex if isinstance(regex, str) else regex.pattern
    for pattern in outputs.patterns:
        allowed |= pattern.constraints
    return tuple(pattern.regex(allowed) for pattern in outputs.patterns)


def read_params(params: object, wildcards: tuple[str, ...] = ()) -> dict[str, Any]:
    """Read a rule's parameters.

    Text that names one of the `wildcards` in braces becomes a function of them.
    """
    if not isinstance(params, Mapping) or not all(isinstance(name, str) for name in params):
        raise JobyardError("params must map names to values", 'Write it like {"depth": 10}.')
    if not wildcards:
        return dict(params)
    wildcard = re.compile(rf"(?<![${{])\{{({'|'.join(wildcards)})\}}")

    def fill(text: str, values: Mapping[str, str]) -> str:
        return wildcard.sub(lambda match: values[match[1]], text)

    return {
        name: partial(fill, value) if isinstance(value, str) and wildcard.search(value) else value
        for name, value in params.items()
    }


def read_after(after: object) -> tuple[str, ...]:
    names = () if after is None else tuple(flatten(after))
    if not all(isinstance(name, str) for name in names):
        raise JobyardError("after takes names", 'Write it like after=["total"].')
    return names


def read_priority(priority: object) -> int | None:
    if not isinstance(priority, int | None):
        raise JobyardError(f"the priority {priority!r} is not a whole number", "Give one.")
    return priority


def read_site(site: object, local: object) -> str | None:
    if not isinstance(site, str | None):
        raise JobyardError(f"the site {site!r} is not a name", 'Write it like site="gpu".')
    if local and site:
        raise JobyardError("a rule cannot be local and have a site", "Keep one.")
    return LOCAL if local else site


def take_resources(settings: dict[str, Any]) -> dict[str, Any]:
    """Take the resources out of `settings`. Each is an amount, or a function that gives one."""
    named = settings.pop("resources", None) or {}
    if not isinstance(named, Mapping) or not all(
        isinstance(name, str) and re.fullmatch(r"[\w.-]+", name) for name in named
    ):
        raise JobyardError("resources must map names to amounts", 'Write it like {"db": 1}.')
    for name in named:  # as a mere counter, it would never reach a scheduler
        if (meant := ELSEWHERE.get(name)) in resources.READERS:
            raise JobyardError(f"'{name}' is not a named resource", f"Use the keyword {meant}=.")
    standard = {name: settings.pop(name) for name in resources.READERS if name in settings}
    return standard | dict(named)


def check_function(function: Callable[..., object]) -> None:
    import inspect

    kinds = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
    if any(is_kind(function) for is_kind in kinds):
        raise JobyardError(
            "calling an async function or a generator does not run it",
            "Use a plain function, which can call asyncio.run().",
        )
    try:
        inspect.signature(function, follow_wrapped=False).bind(None)
    except TypeError:
        problem = "a job's function must take one argument"
        raise JobyardError(problem, "Write it like `def total(job):`.") from None
    except ValueError:
        pass  # compiled code may have no signature
