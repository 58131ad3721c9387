"""`jobyard graph`."""

from __future__ import annotations

import re
from collections import Counter

import click

from jobyard.cli import console, sources
from jobyard.cli.common import folder_option, json_option
from jobyard.cli.launch import without_collection
from jobyard.plan.resolve import resolve
from jobyard.queries.view import StateView

Edges = list[tuple[int, int]]


@click.command()
@click.argument("arguments", nargs=-1, type=click.Path(), metavar="[FILE] [TARGET]...")
@folder_option
@sources.config_options
@click.option(
    "--format",
    "language",
    type=click.Choice(["dot", "mermaid"], case_sensitive=False),
    default="dot",
    show_default=True,
)
@click.option("--rules", is_flag=True, help="One node for each rule, not for each job.")
@json_option
def graph(
    arguments: tuple[str, ...],
    settings: tuple[str, ...],
    config_files: tuple[str, ...],
    language: str,
    rules: bool,
    as_json: bool,
) -> None:
    """Print the graph of jobs, for Graphviz or Mermaid.

    With no arguments, that of the latest run.
    """
    with without_collection():
        if arguments:
            source, blueprint = sources.from_arguments(arguments, settings, config_files)
        else:
            with StateView.open() as view:
                source, blueprint = sources.from_last_run(view.run, settings, config_files)
        found = resolve(blueprint, source.targets)
        if found.resolver:
            with StateView.open() as view:
                view.plan(found)
        jobs = found.jobs
    name = {job: job.rule.name if rules else job.id for job in jobs}
    sizes = Counter(name.values())
    links = dict.fromkeys((name[parent], name[job]) for job in jobs for parent in job.parents)
    if as_json:
        nodes = [{"id": node, "jobs": size} for node, size in sizes.items()]
        console.print_json({"nodes": nodes, "edges": [{"from": a, "to": b} for a, b in links]})
        return
    index = {node: number for number, node in enumerate(sizes)}
    labels = [f"{node} ({size:,})" if size > 1 else node for node, size in sizes.items()]
    draw = _mermaid if language == "mermaid" else _dot
    console.say("\n".join(draw(labels, [(index[a], index[b]) for a, b in links])))


def _dot(labels: list[str], edges: Edges) -> list[str]:
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "&": "&amp;"})
    return [
        "digraph jobs {",
        '  node [shape=box, style=rounded, fontname="sans-serif"];',
        *(f'  n{n} [label="{label.translate(escapes)}"];' for n, label in enumerate(labels)),
        *(f"  n{a} -> n{b};" for a, b in edges),
        "}",
    ]


def _mermaid(labels: list[str], edges: Edges) -> list[str]:
    def escaped(label: str) -> str:
        return re.sub(r"[^\w =,.\[\]()/~-]", lambda match: f"#{ord(match[0])};", label)

    return [
        "flowchart TD",
        *(f'  n{n}["{escaped(label)}"]' for n, label in enumerate(labels)),
        *(f"  n{a} --> n{b}" for a, b in edges),
    ]
