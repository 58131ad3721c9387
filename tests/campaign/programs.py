"""What runs when Jobyard starts a process: its real workers and copy steps, and simulated jobs."""

from __future__ import annotations

import os
import re
import shlex
import signal
import subprocess

from campaign.kernel import Kernel, Process
from campaign.promises import Promises, text_of
from campaign.workflows import chunks, content

from jobyard.cli.progress import Lines
from jobyard.control.queue import background
from jobyard.model.order import Order
from jobyard.pools.staging import Staging
from jobyard.pools.steps import run_step
from jobyard.worker import __main__ as worker
from jobyard.worker.spawn import Spawner


class _Child:
    """Stands for a `Popen`."""

    def __init__(self, process: Process, kernel: Kernel) -> None:
        self.pid, self._process, self._kernel = process.pid, process, kernel

    def poll(self) -> int | None:
        status = self._process.status
        return status and os.waitstatus_to_exitcode(status)

    returncode = property(poll)

    def wait(self, seconds: float = 0.0) -> None:
        self._kernel.sleep(seconds)


class Programs:
    def __init__(self, kernel: Kernel, promises: Promises, note) -> None:
        self.flakiness = 0.0  # the chance that an attempt fails part-way
        self.lingering = 0.0  # and that a child of its shell finishes its output
        self.bad_node = ""
        self._kernel, self._random = kernel, kernel.random
        self._promises = promises
        self._note = note
        self._streams: dict[tuple[int, ...], str] = {}  # what has gone through each pipe
        self._writers: dict[tuple[int, ...], object] = {}
        subprocess.Popen = self._start
        Spawner.__init__ = lambda spawner, _: setattr(spawner, "calls", None)
        Spawner.spawn = lambda _, order, *files: self._spawn(order)

    def _start(self, argv: list[str], **_):
        kernel, name = self._kernel, shlex.split(argv[-1])[-1]
        kernel.step()
        if name == "serve":
            self._note("starts a controller")
            process = kernel.spawn("controller", lambda: background.serve(Lines(quiet=True)))
        else:
            session = name.partition("/")[0]
            process = kernel.spawn("worker", lambda: worker.main(name), session=session)
        kernel.step()
        return _Child(process, kernel)

    def _spawn(self, order: Order) -> int:
        self._kernel.step()
        if order.executable.step:
            self._note(f"{order.executable.step} for {order.job}")
            return self._kernel.spawn("copy", lambda: run_step(order)).pid
        if (
            order.transfers.buffer and Staging.unpack(order.transfers.buffer).repeats
        ):  # only its copy is left
            return self._kernel.spawn("job", lambda: 0).pid
        process = self._kernel.spawn(f"job {order.job}", lambda: self._make(order))
        self._note(f"starts {order.job} as {order.token}: {order.reason}")
        self._promises.started(order, process)
        if order.pipes:
            self._writers[order.peers.mates] = process
        return process.pid

    def _make(self, order: Order) -> int:
        kernel, random = self._kernel, self._random
        _, output, *inputs = shlex.split(order.executable.command)
        if random.random() < 0.2:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        self._read(order, [path for path in inputs if not path.startswith("pipe/")])
        kernel.sleep(random.choice([0.01, 0.01, 0.3, 1, 4]) * random.random())
        texts = self._read(order, inputs)
        fails = random.random() < self.flakiness or kernel.process.host == self.bad_node
        name = order.outputs[0]
        if order.pipes:
            self._streams[order.peers.mates] = content(name, texts)[: 9 if fails else None]
            return int(fails)
        if order.conditions.checkpoint and self._saves(order, content(name, texts)):
            return order.conditions.checkpoint.exit_code
        files = {name: content(name, texts)}
        if name.endswith(".chunks"):
            os.makedirs(output, exist_ok=True)
            files = chunks(name, texts)
        files = {re.sub(f"^{name}", output, path): text for path, text in files.items()}
        _write(files, slice(9))
        kernel.sleep(random.choice([0.01, 0.3, 2]) * random.random())
        if fails:
            return 1
        if random.random() < self.lingering:
            child = kernel.spawn(
                kernel.process.name, lambda: self._finish(files), group=kernel.process.pid
            )
            self._promises.forked(order, child)
        else:
            _write(files, slice(9, None))
        return 0

    def _saves(self, order: Order, work: str) -> bool:
        """At most once. What it resumes from must be of the same inputs."""
        state = f"{order.conditions.checkpoint_folder}/state"
        if saved := text_of(state):
            self._promises.resumed(order, saved, work)
        elif self._random.random() < 0.5:
            _write({f"{state}.new": work}, slice(None))
            os.rename(f"{state}.new", state)
            return True
        return False

    def _finish(self, files: dict[str, str]) -> None:
        """As in `tool > >(gzip > out)`, where the shell ends before the output is whole."""
        self._kernel.sleep(2 * self._random.random())
        _write(files, slice(9, None))

    def _read(self, order: Order, paths: list[str]) -> list[str]:
        texts, writers = [], self._writers
        for path in paths:
            if path.startswith("pipe/"):  # a writer that dies looks like the end of the stream
                self._kernel.wait_for(
                    lambda: order.peers.mates in writers and not writers[order.peers.mates].alive,
                    60,
                )
                texts.append(self._streams.get(order.peers.mates, ""))
            else:
                texts.append(self._promises.read(order, path))
        return texts


def _write(files: dict[str, str], part: slice) -> None:
    for path, text in files.items():
        with open(path, "a" if part.start else "w") as file:
            file.write(text[part])
