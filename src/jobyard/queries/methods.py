"""Put a provenance in few words, with like steps shown once. The command and the pages share it."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Final

from msgspec import Struct

from jobyard.model.errors import abridge, count
from jobyard.model.units import format_duration
from jobyard.queries.provenance import Provenance, TracedFile, TracedRun, TracedStep
from jobyard.schedule.periodic import moment

_MOST_SOURCES: Final = 12
_MOST_NAMED: Final = 30  # parameters, settings, programs or own files
_LONGEST_VALUE: Final = 200  # characters
_MOST_COMPARED: Final = 20  # groups of one rule
_WORD: Final = re.compile(r"[^\W\d_]+|\d+")
_FUNCTION: Final = re.compile(r"[0-9a-f]{32}(?= )")  # starts the recipe of one
_DIGEST: Final = re.compile(r"[0-9a-f]{16,}")


class Section(Struct):
    title: str
    command: str
    facts: list[tuple[str, str]]  # each a label and a text


def headline(provenance: Provenance) -> str:
    files, steps, sources = provenance.files, provenance.steps, provenance.sources
    names = abridge(one.path + f" ({one.note})" * bool(one.note) for one in files)
    least = "" if provenance.complete else "at least "
    read = f", from {least}{count(len(sources), 'source')}" * bool(sources)
    return f"{names + ': m' if names else 'M'}ade by {least}{count(len(steps), 'job')}{read}."


def sections(provenance: Provenance, text_of: Callable[[str], bytes | None]) -> list[Section]:
    """The sources, each group of like steps, and each version of the workflow."""
    found = []
    if sources := provenance.sources:
        facts = [(one.path, _about(one) or "not hashed") for one in sources[:_MOST_SOURCES]]
        if more := len(sources) - len(facts):
            facts.append((f"and {more:,} more", ""))
        found.append(Section("Sources", "", facts))
    runs = {run.number: run for run in provenance.runs}
    for number, group in enumerate(group_steps(provenance.steps), 1):
        first = group[0]
        title = f"{first.rule}: {count(len(group), 'job')}, such as {first.job}"
        run = runs.get(first.run or 0)
        definition = run and run.files.get(first.software.get("conda", ""))
        facts = list(_facts(group, _packages(text_of(definition) if definition else None)))
        title = f"{number}. {title if len(group) > 1 else first.job}"
        found.append(Section(title, first.command.strip("\n"), [one for one in facts if one[1]]))
    return found + list(_workflows(provenance.runs))


def group_steps(steps: Iterable[TracedStep]) -> list[list[TracedStep]]:
    """Gather the steps that differ only in their files, wildcards and parameters."""
    groups: list[list[TracedStep]] = []
    by_rule: dict[str, list[list[TracedStep]]] = {}
    for step in steps:
        known = by_rule.setdefault(step.rule, [])
        group = next((one for one in known[-_MOST_COMPARED:] if _are_alike(one[0], step)), None)
        if group is None:
            known.append(group := [])
            groups.append(group)
        group.append(step)
    return groups


def _are_alike(one: TracedStep, other: TracedStep) -> bool:
    if _setting(one) != _setting(other):
        return False
    if (function := _FUNCTION.match(one.recipe)) or one.recipe == other.recipe:
        return not function or other.recipe.startswith(function[0])
    words, others = set(_WORD.findall(one.recipe)), set(_WORD.findall(other.recipe))
    return words - others <= _own_words(one) and others - words <= _own_words(other)


def _setting(step: TracedStep) -> object:
    cache = step.origin and step.origin.project
    return step.software, step.programs, step.own_files, step.variables, step.note, cache


def _own_words(step: TracedStep) -> set[str]:
    paths = (one.path for one in (*step.inputs, *step.outputs))
    return set(_WORD.findall(" ".join([step.job, *paths, *step.parameters.values()])))


def _facts(group: list[TracedStep], packages: str) -> Iterator[tuple[str, str]]:
    first = group[0]
    yield "note", first.note
    yield "parameters", abridge(_parameters(group), _MOST_NAMED)
    own = (f"{path} ({_short(digest)})" for path, digest in first.own_files.items())
    yield "own files", abridge(own, _MOST_NAMED)
    programs = (
        f"{name.removeprefix('package ')} {one.version}"
        if name.startswith("package ")
        else f"{one.path} ({_short(one.version)})"
        for name, one in first.programs.items()
    )
    yield "programs", abridge(dict.fromkeys(programs), _MOST_NAMED)
    for kind, name in first.software.items():
        yield kind, _short(name) + f": {packages}" * (kind == "conda" and bool(packages))
    yield "variables", ", ".join(first.variables)
    yield "inputs", _files([one for step in group for one in step.inputs])
    yield "outputs", _files([one for step in group for one in step.outputs])
    if origin := first.origin:
        yield "cached", f"first made by {origin.user or 'someone'} in {origin.project}"
    yield "ran", _times(group)


def _parameters(group: list[TracedStep]) -> Iterator[str]:
    values: dict[str, dict[str, None]] = {}
    for step in group:
        for name, value in step.parameters.items():
            values.setdefault(name, {})[value] = None
    for name, seen in values.items():
        if name.endswith(" of the function") and any(map(_is_code, seen)):
            continue  # a helper, for which the workflow's file stands
        name = name.removesuffix(" of the function").strip("'{}").removeprefix("params.")
        texts = list(map(_short, seen))
        yield f"{name}={texts[0]}" if len(texts) == 1 else f"{name}=({abridge(texts, 5)})"


def _is_code(value: str) -> bool:
    return value.startswith("[arguments(") or bool(_DIGEST.fullmatch(value))


def _files(files: list[TracedFile]) -> str:
    """Name a few files, with any that were tampered with first."""
    distinct = {(one.path, one.digest): one for one in files}.values()
    ordered = sorted(distinct, key=lambda one: not one.note.startswith("changed"))
    named = [one.path + f" ({_about(one)})" * bool(_about(one)) for one in ordered[:3]]
    more = len(ordered) - len(named)
    return ", ".join(named) + f" and {more:,} more" * bool(more)


def _about(file: TracedFile) -> str:
    return ", ".join(filter(None, (_short(file.digest), file.note)))


def _times(group: list[TracedStep]) -> str:
    if not (starts := [step.started for step in group if step.started]):
        return ""
    times = " to ".join(dict.fromkeys([moment(min(starts)), moment(max(starts))]))
    nodes = abridge(dict.fromkeys(step.node for step in group if step.node))
    seconds = format_duration(sum(step.seconds or 0 for step in group))
    text = times + f" on {nodes}" * bool(nodes) + f", for {seconds}" + " in all" * (len(group) > 1)
    runs = sorted({step.run for step in group if step.run and not step.origin})
    return text + f", in {_runs(runs)}" * bool(runs)


def _runs(numbers: list[int]) -> str:
    return f"run{'s' * (len(numbers) > 1)} {abridge(map(str, numbers), 6)}"


def _workflows(runs: list[TracedRun]) -> Iterator[Section]:
    alike: dict[str, list[TracedRun]] = {}
    for run in runs:
        alike.setdefault(repr((run.file, run.files, run.config, run.version)), []).append(run)
    for group in alike.values():
        run = group[0]
        files = (f"{path} ({_short(digest)})" for path, digest in run.files.items())
        settings = (
            f"{name}={_short(json.dumps(value, ensure_ascii=False))}"
            for name, value in run.config.items()
        )
        facts = [
            ("files", abridge(files, _MOST_NAMED) or run.file),
            ("config", abridge(settings, _MOST_NAMED)),
            ("config files", ", ".join(run.config_files)),
            ("jobyard", run.version),
        ]
        title = f"The workflow in {_runs([one.number for one in group])}"
        yield Section(title, "", [one for one in facts if one[1]])


def _packages(definition: bytes | None) -> str:
    """What a conda environment's file asks for."""
    if not definition:
        return ""
    import yaml

    try:
        wanted = yaml.safe_load(definition)["dependencies"]
        lists = (one.get("pip", ()) if isinstance(one, dict) else [one] for one in wanted)
        return abridge([str(name) for names in lists for name in names], _MOST_NAMED)
    except (yaml.YAMLError, TypeError, KeyError):  # a plain list, or a lock file
        return ""


def _short(text: str) -> str:
    if _DIGEST.fullmatch(text) and not text.isdecimal():
        return text[:12]
    return text if len(text) <= _LONGEST_VALUE else text[:_LONGEST_VALUE] + "..."
