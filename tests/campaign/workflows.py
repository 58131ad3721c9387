"""Random workflows, and what each of their files must hold in the end."""

from __future__ import annotations

import os
import zlib
from dataclasses import dataclass, field
from random import Random

from jobyard import Workflow, directory, pipe, temp

FEATURES = (
    *("cluster", "pilots", "handover", "temp", "disk", "growth", "pipes", "groups", "buffers"),
    *("policies", "checkpoints", "notices", "caches"),
)
EVENTS = "events.jsonl"
SOURCES = ("in/a", "in/b")
FILE_SIZE = 100
_END = "end\n"


def content(path: str, inputs: list[str]) -> str:
    """It depends on every byte of the inputs, so a wrong read shows in all that follows."""
    return f"{path} {zlib.crc32(''.join(inputs).encode())}".ljust(FILE_SIZE - len(_END)) + _END


def is_whole(text: str) -> bool:
    return len(text) == FILE_SIZE and text.endswith(_END)


def chunks(folder: str, inputs: list[str]) -> dict[str, str]:
    paths = [f"{folder}/{n}" for n in range(1 + zlib.crc32("".join(inputs).encode()) % 3)]
    return {path: content(path, inputs) for path in paths}


@dataclass
class Step:
    """One job; or, if it scatters, a split, a job for each chunk, and a gather."""

    name: str
    inputs: list[str]
    kind: str  # "file", "temp" or "pipe"
    scatters: bool = False
    settings: dict[str, object] = field(default_factory=dict)

    @property
    def output(self) -> str:
        return f"{self.kind}/{self.name}"


class Project:
    def __init__(self, random: Random, features: set[str]) -> None:
        self.features = features
        self.steps: list[Step] = []
        self._random = random
        for number in range(random.randint(2, 9)):
            self._add(f"j{number}")
        read = {path for step in self.steps for path in step.inputs}
        for step in self.steps:
            step.kind = step.kind if step.output in read else "file"
        self.options: dict[str, object] = {"memory": "8G", "keep_going": random.random() < 0.7}
        if "cluster" in features:
            pilots = random.choice([1, 2, "auto"]) if "pilots" in features else "off"
            self.options |= {"on": "simulated", "pilots": pilots, "local_cores": 4}
        else:
            self.options["cores"] = random.randint(4, 6)
        self.budget: int | None = None
        self.pool = random.choice([2, 3, 10]) * 1024
        self.queue = random.choice([2, 5, 1000])

    def _add(self, name: str) -> None:
        random, has = self._random, self._has
        files = [*SOURCES, *(step.output for step in self.steps if step.kind != "pipe")]
        inputs = random.sample(files[-4:], random.randint(1, 2))
        step = Step(name, inputs, "temp" if has("temp", 0.6) else "file")
        settings, lane = step.settings, {"local": True} if has("cluster", 0.15) else {}
        if not lane and has("groups", 0.6):
            lane = {"group": random.choice("gh")}
        if has("growth", 0.3):
            step.scatters = True
        if not step.scatters and has("pipes", 0.3):
            self.steps.append(writer := Step(f"{name}w", inputs, "pipe", False, dict(lane)))
            step.inputs = [writer.output, *random.sample(files, random.randint(0, 1))]
        elif "group" not in lane and has("buffers", 0.5):
            settings |= {"scratch": "1K", "pool": random.choice(["shared", "shared", "node"])}
        settings |= lane | {"cores": random.choice([1, 1, 2]), "retries": random.randint(0, 2)}
        if has("checkpoints", 0.3) and not step.inputs[0].startswith("pipe/"):
            settings["checkpoint"] = True
        if has("policies", 0.6):
            settings |= random.choice(
                [
                    {"backoff": "2s"},
                    {"on_failure": "hold"},
                    {"on_exit": {1: "retry"}},
                    {"on_exit": {"signal": "hold"}, "periodic": {"release": {"held": "5s"}}},
                    {"time": "30s"},
                    {"memory": "1G"},
                    {"max_starts": 2},
                ]
            )
        self.steps.append(step)

    def _has(self, feature: str, chance: float) -> bool:
        return feature in self.features and self._random.random() < chance

    def settings_file(self, scratch: str) -> str:
        notify = f'[notify]\nevents = "{EVENTS}"' * ("notices" in self.features)
        return f"""
            {notify}
            [sites.simulated]
            listen = "off"
            poll = "6s"
            max_queued = {self.queue}
            pilot_cores = 4
            pilot_idle = "5s"
            pilot_wait = "20s"
            probe_after = "15s"
            [pools.shared]
            path = "{scratch}/shared"
            capacity = {self.pool}
            other_timeout = "30s"
            [pools.node]
            path = "{scratch}/{{node}}"
            capacity = 10240
            node_local = true
            other_timeout = "30s"
        """

    def workflow(self) -> Workflow:
        wf = Workflow()
        for step in self.steps:
            inputs = self._scatter(wf, step) if step.scatters else step.inputs
            _rule(wf, step.name, inputs, step.output, step.settings)
        wf.target([step.output for step in self.steps if step.kind == "file"])
        return wf

    def _scatter(self, wf: Workflow, step: Step):
        kind, name = "temp" if "temp" in self.features else "file", step.name
        folder, parts = f"{kind}/{name}.chunks", f"{kind}/{name}.parts"
        _rule(wf, f"{name}split", step.inputs, folder, {"decides": True})
        _rule(wf, f"{name}part", [folder + "/{n}"], parts + "/{n}", step.settings)
        return lambda _: [
            f"{parts}/{n}" for n in sorted(os.listdir(wf.outputs_of(f"{name}split")[0]))
        ]

    def expected(self, sources: dict[str, str]) -> dict[str, str]:
        """Every file that is ever made, worked out with no help from Jobyard."""
        files, kind = dict(sources), "temp" if "temp" in self.features else "file"
        for step in self.steps:
            texts = [files[path] for path in step.inputs]
            if step.scatters:
                pieces = chunks(f"{kind}/{step.name}.chunks", texts)
                parts = {path.replace(".chunks", ".parts"): text for path, text in pieces.items()}
                parts = {path: content(path, [text]) for path, text in parts.items()}
                files, texts = files | pieces | parts, list(parts.values())
            files[step.output] = content(step.output, texts)
        return files

    def __str__(self) -> str:
        return "\n".join(map(str, [*self.steps, self.options]))


def _rule(wf: Workflow, name: str, inputs, path: str, settings: dict[str, object]) -> None:
    is_folder = path.endswith(".chunks")
    output = directory(path) if is_folder else path
    if path.startswith("temp/"):
        output = temp(output, size=FILE_SIZE * (3 if is_folder else 1))
    elif path.startswith("pipe/"):
        output = pipe(output)
    wf.rule(name, input=inputs, output=output, shell="make {output} {input}", **settings)
