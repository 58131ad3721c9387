"""A random workflow: the files that its user keeps, and what a clean build of them gives.

Nothing here uses Jobyard. All that the user can change is a choice, such as the word in a script.
"""

import shlex
import sys
from dataclasses import dataclass, field
from pathlib import PurePath

WORDS = "ant", "bee", "cat"  # of one length, so that an edit keeps a file's size
SAMPLES = "a", "b", "c"
SOURCES = "sample", "sample", "folder", "link"
BODIES = {  # each with the choices that it reads, where {} is the rule
    "shell": (),
    "variable": ("variable",),
    "program": ("program",),
    "settings": ("{} script",),
    "awk": ("{} script",),
    "sh": ("{} script", "{} module"),
    "python": ("{} script", "{} module", "module of scripts"),
    "function": ("{} module", "module of functions"),
    "late import": ("{} module", "module of functions"),
}
FUNCTIONS = "function", "late import"
SUFFIXES = {"file": ".txt", "link": ".txt", "folder": ".d", "flag": ".flag"}


class Link(str):
    """In place of a file's text: where it points."""


@dataclass(eq=False)
class Rule:
    id: str
    body: str
    form: str
    is_temporary: bool
    is_switched: bool  # its outputs go where `--set out=` says
    is_per_sample: bool
    reader: str  # with `head`, many a change makes no difference to the output
    reads_config: bool
    inputs: list  # each a kind of source or a rule, and the route to it
    undeclared: int | None = None  # the index of one that only its command names

    def output(self, choices, sample):
        root = choices["out"] if self.is_switched else "work"
        return f"{root}/{self.id}/{sample if self.is_per_sample else 'all'}{SUFFIXES[self.form]}"


@dataclass
class Job:
    rule: Rule
    sample: str
    output: str
    text: str = ""
    inputs: list = field(default_factory=list)
    makers: list = field(default_factory=list)  # the outputs that it reads
    basis: tuple = ()  # all that may make it run again


def random_rules(random):
    rules, count = [], random.randint(5, 7)
    first_switched = random.randint(2, count - 1)
    for number in range(count):
        form = random.choice(["file"] * 4 + ["folder", "folder", "flag", "link"])
        origins = [random.choice(rules[-3:] or SOURCES), random.choice([*rules, *SOURCES])]
        inputs = [_route(random, one) for one in dict.fromkeys(origins[: random.randint(1, 2)])]
        is_per_sample = random.random() < 0.5 and any(_has_samples(one) for one, _ in inputs)
        if form == "link":
            if _is_one_file(*inputs[0]) and (is_per_sample or not _has_samples(inputs[0][0])):
                del inputs[1:]
            else:
                form = "file"
        rule = Rule(
            id=f"r{number}",
            body="shell" if form == "link" else random.choice(list(BODIES)),
            form=form,
            is_temporary=form in ("file", "folder") and random.random() < 0.35,
            is_switched=number >= first_switched,
            is_per_sample=is_per_sample,
            reader=random.choice(["cat", "cat", "head -n1"]),
            reads_config=random.random() < 0.3,
            inputs=inputs,
        )
        _leave_undeclared(rule)
        rules.append(rule)
    return rules


def _leave_undeclared(rule):
    """Have a command only name an output, if its other input brings that one's job along."""
    if len(rule.inputs) == 2 and rule.body not in FUNCTIONS:
        for index, (origin, route) in enumerate(rule.inputs):
            is_one = origin in _ancestors(rule.inputs[1 - index][0]) and not origin.is_per_sample
            if is_one and route in ("plain", "member") and origin.form in ("file", "folder"):
                rule.undeclared = index


def _ancestors(origin):
    parents = [one for one, _ in getattr(origin, "inputs", ()) if isinstance(one, Rule)]
    return {*parents, *(one for parent in parents for one in _ancestors(parent))}


def _route(random, origin):
    routes = ["plain", "plain"]
    if isinstance(origin, Rule):
        routes += ["dots"] + ["linked folder"] * (not origin.is_switched)
        routes += ["member"] * 2 * (origin.form == "folder")
        if origin.form == "file" and not origin.is_per_sample:
            routes += ["parent"] * (not origin.is_temporary) + ["link"] * (not origin.is_switched)
    return origin, random.choice(routes)


def _has_samples(origin):
    return origin == "sample" or getattr(origin, "is_per_sample", False)


def _is_one_file(origin, route):
    if not isinstance(origin, Rule):
        return origin != "folder"
    return route == "member" or (origin.form in ("file", "link") and route != "parent")


def options(rules):
    """Every choice that bears on these rules, with its values. A story starts with the first."""
    found = {"out": ("A", "B"), "samples": ("ab", "abc", "b"), "config": WORDS, "comment": WORDS}
    for rule in rules:
        own = ["command", "parameter", "name"] + ["comment"] * ("{} script" in BODIES[rule.body])
        found |= {f"{rule.id} {name}": WORDS for name in own}
        found |= {name.format(rule.id): WORDS for name in BODIES[rule.body]}
        found[f"{rule.id} memory"] = "10M", "20M"
        if rule.body == "program":
            found["program build"] = WORDS
        if len(rule.inputs) > 1:
            found[f"{rule.id} names"] = "xy", "yx"
        for origin, _ in rule.inputs:
            if origin == "sample":
                found |= {f"data {s} {line}": WORDS for s in "ab" for line in ("head", "tail")}
                found["data a place"] = "here", "linked"
            elif origin == "folder":
                found |= {"data member": WORDS, "data shelf": WORDS, "data extra": ("", *WORDS)}
            elif origin == "link":
                found |= {"data link": ("v1", "v2"), "data v1": WORDS, "data v2": WORDS}
    return found


def user_files(rules, choices):
    """The text of each file that the user keeps, by its path from the project."""

    def word(name):
        return choices.get(name, WORDS[0])

    files = {
        "workflow.py": _workflow(rules, choices),
        "config.toml": f"word = '{word('config')}'\nsamples = {list(choices['samples'])}\n",
        "../bin/tool": f"#!/bin/sh\n# {word('program build')}\necho {word('program')}\n",
        "scripts/common.py": f"WORD = '{word('module of scripts')}'\n",
        "shared.py": f"WORD = '{word('module of functions')}'\n",
        "alias": Link("work"),
        "refs/member.txt": f"{word('data member')}\n",
        "refs/more": Link("../shelf"),
        "shelf/book.txt": f"{word('data shelf')}\n",
        "current.txt": Link(f"versions/{choices.get('data link', 'v1')}.txt"),
        "versions/v1.txt": f"{word('data v1')}\n",
        "versions/v2.txt": f"{word('data v2')}\n",
    }
    if extra := choices.get("data extra"):
        files["refs/extra.txt"] = f"{extra}\n"
    for s in SAMPLES:
        files[f"data/{s}.txt"] = f"{s} {word(f'data {s} head')}\n{word(f'data {s} tail')}\n"
    if choices.get("data a place") == "linked":
        files["archive/a.txt"], files["data/a.txt"] = files["data/a.txt"], Link("../archive/a.txt")
    for rule in rules:
        files[f"{rule.id}.txt"] = Link(rule.output(choices | {"out": "A"}, "a"))
        files |= _code(rule, *(word(f"{rule.id} {one}") for one in ("script", "module", "comment")))
    return files


def _code(rule, script, module, comment):
    stem = f"scripts/{rule.id}"
    imports = "from {} import WORD\n\ndef words():\n    return '" + module + " ' + WORD\n"
    return {
        "settings": {f"{stem}.cfg": f"{script}\n# {comment}\n"},
        "awk": {f"{stem}.awk": f'# {comment}\nBEGIN {{ print "{script}" }}\n'},
        "sh": {
            f"{stem}.sh": f'# {comment}\n. {stem}_lib.sh\nemit "{script} $word" "$@"\n',
            f"{stem}_lib.sh": f"word={module}\n",
        },
        "python": {
            f"{stem}.py": f"# {comment}\nimport os, sys\nfrom {rule.id}_lib import words\n"
            f"os.execvp('emit', ['emit', '{script} ' + words(), *sys.argv[1:]])\n",
            f"{stem}_lib.py": imports.format("common"),
        },
        **{body: {f"{rule.id}_tools.py": imports.format("shared")} for body in FUNCTIONS},
    }.get(rule.body, {})


def _workflow(rules, choices):
    lines = [
        f"# {choices['comment']}",
        "import subprocess",
        "from jobyard import Workflow, directory, expand, temp",
        *(f"import {rule.id}_tools" for rule in rules if rule.body == "function"),
        "wf = Workflow(config={'out': 'A'})",
        "def at(path): return path.replace('OUT', wf.config['out'])",
        "def each(path): return expand(at(path), s=wf.config['samples'])",
    ]
    patterns = choices | {"out": "OUT"}
    for rule in rules:
        lines += _definition(rule, patterns)
    for rule in _final(rules):
        path = _target(rule, rule.output(patterns, "{s}"))
        lines.append(f"wf.target({'each' if rule.is_per_sample else 'at'}({path!r}))")
    return "\n".join(lines) + "\n"


def _definition(rule, choices):
    name, word = rule_name(rule, choices), choices[f"{rule.id} command"]
    names = choices.get(f"{rule.id} names", "x")
    files = {
        key: f"{'each' if _has_samples(origin) and not rule.is_per_sample else 'at'}"
        f"({_spelling(origin, route, choices, '{s}')!r})"
        for key, (origin, route) in zip(names, rule.inputs, strict=True)
    }
    named = "" if rule.undeclared is None else f", 'named': {files.pop(names[rule.undeclared])}"
    inputs = ", ".join(f"{key!r}: {path}" for key, path in files.items())
    output = f"at({rule.output(choices, '{s}')!r})"
    output = f"directory({output})" if rule.form == "folder" else output
    output = f"temp({output})" if rule.is_temporary else output
    words = repr(choices[f"{rule.id} parameter"]) + " + wf.config['word']" * rule.reads_config
    head = (
        f"wf.rule({name!r}, input={{{inputs}}}, output={output}, params={{'p': {words}{named}}}, "
        f"memory={choices[f'{rule.id} memory']!r}"
    )
    if rule.body in FUNCTIONS:
        return [
            f"@{head})",
            f"def {name}(job):",
            *[f"    import {rule.id}_tools"] * (rule.body == "late import"),
            "    with open('ran.log', 'a') as log: print(job.output[0], file=log)",
            f"    named = [job.input[name] for name in {sorted(names)}]",
            "    paths = [p for one in named for p in (one if hasattr(one, '__len__') else [one])]",
            f"    subprocess.run(['emit', {rule.id}_tools.words(), '{word} ' + job.params.p,",
            f"        job.output[0], {rule.form!r}, {rule.reader!r}, *paths], check=True)",
        ]
    start = {
        "shell": "emit ''",
        "variable": 'emit "$FLAVOUR"',
        "program": 'emit "$(tool)"',
        "settings": f'emit "$(head -n1 scripts/{rule.id}.cfg)"',
        "awk": f'emit "$(awk -f scripts/{rule.id}.awk)"',
        "sh": f"sh scripts/{rule.id}.sh",
        "python": f"{shlex.quote(sys.executable)} scripts/{rule.id}.py",
    }[rule.body]
    paths = " ".join(f"{{input.{k}}}" if k in files else "{params.named}" for k in sorted(names))
    rest = f"\"{word} {{params.p}}\" {{output}} {rule.form} '{rule.reader}' {paths}"
    return [f"{head}, shell={f'echo {{output}} >> ran.log; {start} {rest}'!r})"]


def rule_name(rule, choices):
    return f"{rule.id}_{choices[f'{rule.id} name']}"


def _spelling(origin, route, choices, sample):
    if not isinstance(origin, Rule):
        return {"sample": f"data/{sample}.txt", "folder": "refs", "link": "current.txt"}[origin]
    path = origin.output(choices, sample)
    return {
        "plain": path,
        "dots": f"data/../{path}",
        "linked folder": path.replace("work", "alias"),
        "link": f"{origin.id}.txt",
        "member": f"{path}/part.txt",
        "parent": str(PurePath(path).parent),
    }[route]


def _final(rules):
    read = {origin for rule in rules for origin, _ in rule.inputs}
    return [rule for rule in rules if rule not in read]


def _target(rule, output):
    return f"{output}/part.txt" if rule.form == "folder" else output


def default_targets(rules, choices):
    samples = choices["samples"]
    return list(dict.fromkeys(rule.output(choices, s) for rule in _final(rules) for s in samples))


def clean_build(rules, choices, targets):
    """The jobs that the targets need, by output, each after those that it reads."""
    files, jobs = user_files(rules, choices), {}

    def source_texts(origin, sample):
        paths = {
            "sample": ["archive/a.txt" if sample == "a" else "", f"data/{sample}.txt"],
            "folder": ["refs/extra.txt", "refs/member.txt", "shelf/book.txt"],
            "link": [files["current.txt"]],
        }[origin]
        return [files[one] for one in paths if type(files.get(one)) is str]

    def build(rule, sample):
        if (output := rule.output(choices, sample)) in jobs:
            return jobs[output]
        job, texts = Job(rule, sample, output), []
        names = choices.get(f"{rule.id} names", "x")
        for _, (origin, route) in sorted(zip(names, rule.inputs, strict=True)):
            gathers = _has_samples(origin) and not rule.is_per_sample
            for one in choices["samples"] if gathers else [sample]:
                job.inputs.append(_spelling(origin, route, choices, one))
                if isinstance(origin, Rule):
                    job.makers.append((maker := build(origin, one)).output)
                    texts.append(maker.text)
                else:
                    texts += source_texts(origin, one)
        parameter = choices[f"{rule.id} parameter"] + choices["config"] * rule.reads_config
        more = " ".join(choices[name.format(rule.id)] for name in BODIES[rule.body])
        words = f"{choices[f'{rule.id} command']} {parameter} {more}\n"
        read = texts if rule.reader == "cat" else [text.splitlines(True)[0] for text in texts]
        job.text = texts[0] if rule.form == "link" else words + "".join(read)
        job.basis = job.inputs, words, texts, choices.get(f"{rule.id} comment")
        jobs[output] = job
        return job

    for rule in rules:
        for sample in choices["samples"]:
            if rule.output(choices, sample) in targets:
                build(rule, sample)
    return jobs
