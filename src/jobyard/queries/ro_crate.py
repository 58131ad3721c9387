"""Write a provenance as a Workflow Run RO-Crate.

A crate is for publishing. So it holds the files that were asked about and the code that made
them; other data, which may be large or private, is only described.
"""

from __future__ import annotations

import io
import json
import os
import tempfile
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from typing import Any, Final
from urllib.parse import quote

from rocrate.model import ComputerLanguage, ContextEntity
from rocrate.rocrate import ROCrate

from jobyard.formats.kinds import is_snakefile
from jobyard.model.errors import abridge
from jobyard.model.files import is_inside, is_url, mirrored
from jobyard.plan.references.languages import is_code_name
from jobyard.queries.methods import group_steps, headline
from jobyard.queries.provenance import Provenance, TracedFile, TracedRun, TracedStep
from jobyard.system import fresh
from jobyard.system.observe import observe

_TERMS: Final = "https://w3id.org/ro/terms/workflow-run/context"
_PROFILES: Final = (
    ("Process Run Crate", "https://w3id.org/ro/wfrun/process", "0.5"),
    ("Workflow Run Crate", "https://w3id.org/ro/wfrun/workflow", "0.5"),
    ("Workflow RO-Crate", "https://w3id.org/workflowhub/workflow-ro-crate", "1.0"),
)
_COMPLETED: Final = "http://schema.org/CompletedActionStatus"
_PARAMETER_TYPES: Final = {bool: "Boolean", int: "Integer", float: "Float", str: "Text"}


def write_crate(
    provenance: Provenance, text_of: Callable[[str], bytes | None], folder: str
) -> list[str]:
    """Write the crate, whole or not at all. Returns the files that it should hold, and cannot."""
    builder = _CrateBuilder(provenance, text_of)
    os.makedirs(parent := os.path.dirname(os.path.abspath(folder)), exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".crate-", dir=parent) as draft:
        builder.crate.write(f"{draft}/crate")
        os.rename(f"{draft}/crate", os.path.abspath(folder))
    return builder.lacking


class _CrateBuilder:
    def __init__(self, provenance: Provenance, text_of: Callable[[str], bytes | None]) -> None:
        self.crate = crate = ROCrate(version="1.1")
        self.lacking: list[str] = []
        self._text_of = text_of
        self._files: dict[tuple[str, str], Any] = {}
        self._taken = {"ro-crate-metadata.json", "ro-crate-preview.html"}
        crate.metadata.extra_contexts.append(_TERMS)
        names = [one.path for one in provenance.files] or [provenance.steps[-1].job]
        crate.name = f"How {abridge(names)} came about"
        crate.description = headline(provenance)
        crate.license = "Not specified"
        for file in provenance.files:
            self._copy(file)
        workflows = {run.number: self._workflow(run) for run in reversed(provenance.runs)}
        for number, group in enumerate(group_steps(provenance.steps), 1):
            tool = self._tool(number, group[0])
            for step in group:
                self._add_step(step, tool)
        runs = [run for run in provenance.runs if workflows[run.number]]
        for run in runs:
            self._add_run(run, workflows[run.number], provenance)
        for name, address, version in _PROFILES if runs else _PROFILES[:1]:
            profile = self._add(f"{address}/{version}", "CreativeWork", name=name, version=version)
            crate.root_dataset.append_to("conformsTo", profile)

    def _add(self, identifier: str, kind: str, /, **properties: object) -> Any:
        known = {name: value for name, value in properties.items() if value not in (None, "", [])}
        entity = self.crate.add(ContextEntity(self.crate, identifier, {"@type": kind}))
        for name, value in known.items():
            entity[name] = value
        return entity

    def _described(self, file: TracedFile) -> Any:
        """The entity of a file, which need not be in the crate."""
        if (key := (file.path, file.digest)) not in self._files:
            identifier = f"#file/{file.digest[:12]}/{quote(file.path)}".replace(" ", "_")
            properties = _properties(file) | {"contentUrl": file.path * is_url(file.path)}
            self._files[key] = self._add(identifier, "File", **properties)
        return self._files[key]

    def _copy(self, file: TracedFile) -> Any:
        """Put a file in the crate, if it still has the contents that provenance speaks of."""
        if (key := (file.path, file.digest)) in self._files:
            return self._files[key]
        now = None if is_url(file.path) else observe(file.path, None, fresh.View())
        if not now or now.digest != file.digest:
            self.lacking.append(file.path)
            return self._described(file)
        add = self.crate.add_dataset if os.path.isdir(file.path) else self.crate.add_file
        place = self._place(file)
        self._files[key] = add(os.path.abspath(file.path), place, properties=_properties(file))
        return self._files[key]

    def _place(self, file: TracedFile) -> str:
        """A file's path in the crate: its own, unless another version has that."""
        path = file.path
        if path in self._taken or not is_inside(path):
            path = f"other/{file.digest[:12]}/{mirrored(path)}"
        self._taken.add(path)
        return path

    def _workflow(self, run: TracedRun) -> Any:
        """Add a run's files as it read them, and return the main one. The latest run's leads."""
        entities: list[Any] = []
        for path, digest in run.files.items():
            if (path, digest) not in self._files and (text := self._text_of(digest)):
                file = TracedFile(path, digest, len(text))
                given: dict[str, Any] = {"dest_path": self._place(file)}
                given["properties"] = _properties(file)
                if entities:
                    entity = self.crate.add_file(io.BytesIO(text), **given)
                else:
                    given |= {"main": not self.crate.mainEntity, "lang": self._language(path)}
                    entity = self.crate.add_workflow(io.BytesIO(text), **given)
                self._files[path, digest] = entity
            if (path, digest) in self._files:
                entities.append(self._files[path, digest])
        return entities[0] if entities else None

    def _language(self, path: str) -> Any:
        if is_snakefile(path):
            return "snakemake"
        return self.crate.add(ComputerLanguage(self.crate, "#jobyard", {"name": "Jobyard"}))

    def _tool(self, number: int, step: TracedStep) -> Any:
        """The code and the software that a group of like steps ran."""
        needs = [
            self._add(
                f"#program/{quote(name)}/{quote(one.version)}",
                "SoftwareApplication",
                name=name.removeprefix("package "),
                softwareVersion=one.version if name.startswith("package ") else None,
                identifier=None if name.startswith("package ") else f"blake3:{one.version}",
                description=one.path,
            )
            for name, one in step.programs.items()
        ]
        for path, digest in step.own_files.items():
            is_code = is_code_name(path) or os.access(path, os.X_OK)
            needs.append((self._copy if is_code else self._described)(TracedFile(path, digest)))
        software = "; ".join(f"{kind}: {name}" for kind, name in step.software.items())
        return self._add(
            f"#tool/{number}",
            "SoftwareApplication",
            name=step.rule,
            description=software,
            softwareRequirements=needs,
        )

    def _add_step(self, step: TracedStep, tool: Any) -> None:
        name = f"#step/{step.id}"
        values = [
            self._add(f"{name}/{quote(key)}", "PropertyValue", name=key, value=value)
            for key, value in step.parameters.items()
        ]
        image = step.software.get("container")
        action = self._add(
            name,
            "CreateAction",
            name=step.job,
            description=step.command,
            disambiguatingDescription=step.note
            or (step.origin and f"taken from a cache, and first made in {step.origin.project}"),
            instrument=tool,
            object=[*map(self._described, step.inputs), *values],
            result=list(map(self._described, step.outputs)),
            location=step.node and self._add(f"#node/{quote(step.node)}", "Place", name=step.node),
            containerImage=image
            and self._add(f"#image/{quote(image)}", "ContainerImage", name=image),
            actionStatus=_COMPLETED,
            **_span([step]),
        )
        self.crate.root_dataset.append_to("mentions", action)

    def _add_run(self, run: TracedRun, workflow: Any, provenance: Provenance) -> None:
        """Add the run as one action, from what its steps read to what they left for others."""
        steps = [step for step in provenance.steps if step.run == run.number]
        ids = {step.id for step in steps}
        given = [one for step in steps for one in step.inputs if ids.isdisjoint(one.steps)]
        others = (one for step in provenance.steps if step.id not in ids for one in step.inputs)
        left = [one for one in (*provenance.files, *others) if not ids.isdisjoint(one.steps)]
        action = self._add(
            f"#run/{run.number}",
            "CreateAction",
            name=f"Run {run.number} of {run.file}",
            description=f"Jobyard {run.version}, on {run.site}",
            instrument=workflow,
            object=[*self._distinct(given), *self._configuration(run, workflow)],
            result=self._distinct(left),
            actionStatus=_COMPLETED,
            **_span(steps),
        )
        self.crate.root_dataset.append_to("mentions", action)

    def _distinct(self, files: Iterable[TracedFile]) -> list[Any]:
        return list({entity.id: entity for entity in map(self._described, files)}.values())

    def _configuration(self, run: TracedRun, workflow: Any) -> Iterable[Any]:
        for key, value in run.config.items():
            identifier = f"#setting/{workflow.id}/{quote(key)}"
            if not (parameter := self.crate.get(identifier)):
                kind = _PARAMETER_TYPES.get(type(value), "Text")
                parameter = self._add(identifier, "FormalParameter", name=key, additionalType=kind)
                workflow.append_to("input", parameter)
            yield self._add(
                f"#run/{run.number}/{quote(key)}",
                "PropertyValue",
                name=key,
                value=value if isinstance(value, str) else json.dumps(value),
                exampleOfWork=parameter,
            )


def _properties(file: TracedFile) -> dict[str, Any]:
    properties = {
        "name": file.path,
        "identifier": file.digest and f"blake3:{file.digest}",
        "contentSize": "" if file.size is None else str(file.size),
        "description": file.note,
    }
    return {name: value for name, value in properties.items() if value}


def _span(steps: list[TracedStep]) -> dict[str, str]:
    times = [step.started + gap for step in steps if step.started for gap in (0, step.seconds or 0)]
    ends = {"startTime": min(times), "endTime": max(times)} if times else {}
    return {
        name: datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")
        for name, seconds in ends.items()
    }
