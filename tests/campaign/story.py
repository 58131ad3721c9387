"""One seed: a user keeps running a workflow through a storm of faults, and then in the calm."""

from __future__ import annotations

import glob
import os
import re
import signal
import sys
import traceback
from collections.abc import Callable
from random import Random
from typing import NoReturn

from campaign import system
from campaign.caches import Caches
from campaign.cluster import NODES, Cluster
from campaign.kernel import Kernel, Process
from campaign.programs import Programs
from campaign.promises import Promises, text_of
from campaign.workflows import FEATURES, SOURCES, Project, content

from jobyard import JobyardError
from jobyard.cli.submit import submit
from jobyard.cli.wait import wait
from jobyard.control import steering
from jobyard.control.options import Reporter
from jobyard.control.requests import Request
from jobyard.model.outcome import Cause
from jobyard.model.records import State
from jobyard.queries.view import StateView
from jobyard.store.lease import LeaseBusy, LeaseLost

HOME, ELSEWHERE = "login1", "login2"
MESSAGE_FAULTS = ("lost", "late", "stale", "forgotten", "repeated", "ambiguous", "busy")
_PATIENCE = 1500.0  # virtual seconds for a run in the calm
_CALM_RUNS = 3  # an earlier fault may still fail or hold a job in the first ones


class Story:
    def __init__(self, seed: int, conclude: Callable[[str, Story], NoReturn]) -> None:
        self.log: list[str] = []
        self.random = random = Random(seed)
        self.kernel = kernel = Kernel(random)
        self.faults: list[str] = []  # that happened
        self._conclude = conclude
        self._submitted: dict[str, bool] = {}  # by output, whether `submit` printed its id

        # Each seed has only some features and faults, so that rare pairs are not drowned out.
        self.features = {name for name in FEATURES if random.random() < 0.55}
        self.project = Project(random, self.features)
        self._blows = [blow for blow in _BLOWS if random.random() < 0.4] or [Story.kill_controller]
        self._sources = {path: content(path, []) for path in SOURCES}
        scratch = os.path.abspath("../pools")
        os.makedirs(scratch)
        os.mkdir("in")
        with open("jobyard.toml", "w") as file:
            file.write(self.project.settings_file(scratch))
        self.log.append(f"{self.project} {sorted(self.features)}")

        hosts = (HOME, ELSEWHERE, *NODES) * ("caches" in self.features)
        (caches := Caches(kernel, os.path.abspath(".."), hosts)).install()
        self.promises = Promises(kernel, caches, self.fail)
        self.disk = system.install(kernel)
        self.disk.on_append, self.disk.on_commit = self.promises.appended, self.promises.committed
        self.programs = Programs(kernel, self.promises, self.note)
        self.cluster = Cluster(kernel, self.promises, self.note)
        kernel.on_crash = self._crashed
        sys.stdout = sys.stderr = _Terminal(self.note)

    def tell(self) -> NoReturn:
        self.kernel.spawn("user", self._tell, host="laptop")
        self.kernel.run()
        raise AssertionError("every process waits for ever")

    def note(self, text: str) -> None:
        process = self.kernel.process
        if text.startswith("FAULT"):
            self.faults.append(text.split()[1])
        self.log.append(f"{self.kernel.now:8.2f} {process.host} {process.pid % 1000:3} {text}")

    def fail(self, problem: str) -> NoReturn:
        self.note(problem)
        self._conclude(problem, self)

    def _tell(self) -> None:
        self._write_sources()
        if "disk" in self.features:
            self._choose_budget()
        self._storm()
        self._calm()
        if self.random.random() < 0.4:
            self._edit_a_source()
            self._storm()
            self._calm()
        starts = len(self.promises.orders)
        if self._run_to_the_end() or len(self.promises.orders) > starts:
            self.fail("promise 2: a run after the last one had something to do")
        self._conclude("", self)

    def _storm(self) -> None:
        kernel, random, programs = self.kernel, self.random, self.programs
        chance = random.choice([0.03, 0.1, 0.25])
        self.cluster.chances = {name: chance for name in MESSAGE_FAULTS if random.random() < 0.4}
        programs.flakiness = random.choice([0, 0.1, 0.3])
        programs.bad_node = random.choice(["", "", NODES[0]])
        # A child's failure is invisible by design, so it must have no reason to fail.
        is_gentle = not {Story.fill_disk, Story.preempt} & {*self._blows}
        programs.lingering = 0.2 * is_gentle
        latest = None
        for _ in range(random.randint(3, 14)):
            if not self._running():
                has_succeeded = latest and latest.status == 0
                if has_succeeded and random.random() < 0.7:
                    break
                host = ELSEWHERE if random.random() < 0.05 else HOME
                can_hand_over = {"cluster", "handover"} <= self.features and not self.project.budget
                latest = self._start_controller(host, can_hand_over and random.random() < 0.6)
            kernel.sleep(random.choice([0.2, 1, 3, 8]) * random.random())
            blow = random.choice(self._blows)
            self.note(f"FAULT {blow.__name__}")
            blow(self)
            if random.random() < 0.2:
                kernel.spawn("why", self._ask_why, host=HOME)
            kernel.sleep(random.choice([0.2, 1, 3]) * random.random())

    def _calm(self) -> None:
        kernel = self.kernel
        self.cluster.chances, self.programs.flakiness, self.programs.bad_node = {}, 0, ""
        for process in (everyone := kernel.living(lambda _: True)):
            process.traps.clear()
        thaw = max(process.frozen_until for process in everyone)
        kernel.sleep(max(self.disk.full_until, thaw) - kernel.now)
        self.note("the faults have stopped")
        # It would wait, as it should, for a worker that has died out of its sight.
        kernel.kill_all(lambda one: one.name == "controller" and one.host == ELSEWHERE)
        if not kernel.wait_for(lambda: not self._running("steer"), _PATIENCE, 1):
            self.fail("promise 1: a controller does not end")
        if not any(self._release_and_run(HOME) for _ in range(_CALM_RUNS)):
            self.fail("promise 1: the run does not succeed once the faults have stopped")
        self.promises.finished(self.project.expected(self._sources))
        self._await_submitted()

    def _await_submitted(self) -> None:
        """Each job whose id was printed has ended, and is right unless the storm failed it."""

        def main() -> None:
            wait.main([], standalone_mode=False)
            with StateView.open() as view:
                records = view.records()
            made = {one.result.outputs[0].path for one in records if one.result}
            for output in made & self._submitted.keys():
                if text_of(output) != content(output, [self._sources[SOURCES[1]]]):
                    self.fail(f"promise 1: in the end {output} holds {text_of(output)!r}")
            lost = sum(self._submitted.values()) - len(made & self._submitted.keys())
            failed = [one for one in records if one.id.startswith("make-") and not one.result]
            if lost > sum(
                one.state in (State.FAILED, State.CANCELLED, State.HELD) for one in failed
            ):
                self.fail("promise 1: a job that was submitted has been lost")

        waiter = self.kernel.spawn("wait", main, host=HOME) if self._submitted else None
        if not self.kernel.wait_for(lambda: not self._running("wait"), _PATIENCE, 1):
            self.fail(
                f"promise 1: {'`wait`' if waiter and waiter.alive else 'a controller'} does not end"
            )

    def _release_and_run(self, host: str) -> bool:
        self._steer("release", self._jobs(everything=True))
        self.kernel.wait_for(lambda: not self._running("steer"), _PATIENCE, 1)
        since, status = len(self.log), self._run_to_the_end(host)
        if host == HOME and f"results are on {ELSEWHERE}" in "".join(self.log[since:]):
            self._release_and_run(ELSEWHERE)  # as the message says
        return not status

    def _run_to_the_end(self, host: str = HOME) -> int:
        controller = self._start_controller(host)
        if not self.kernel.wait_for(lambda: not controller.alive, _PATIENCE, 1):
            self.fail("promise 1: a controller does not end")
        return controller.status

    def _running(self, *others: str) -> list[Process]:
        return self.kernel.living(lambda one: one.name in ("controller", *others))

    def _start_controller(self, host: str, submit_all: bool = False, targets=()) -> Process:
        def main() -> int:
            self.note(
                "jobyard run" + " --submit-all" * submit_all + "".join(f" {one}" for one in targets)
            )
            options = self.project.options | {"disk": self.project.budget, "submit_all": submit_all}
            result = self.project.workflow().run(*targets, check=False, **options)
            if result.exit_status == 1 and {*result.counts} - {"done"} == {"waiting"}:
                self._stopped_short()
            return result.exit_status

        return self.kernel.spawn("controller", main, host=host)

    def _stopped_short(self) -> None:
        """Nothing has failed, and nothing is held."""
        if not any(re.search("budget|failed|without --submit-all", line) for line in self.log[-4:]):
            self.fail("promise 5: a run stopped with jobs waiting, and gave no reason")

    def _crashed(self, error: BaseException) -> None:
        """A process may give up for these reasons, with a message, and for no other."""
        is_full = self.disk.full_until and re.search("No space|is full", str(error))
        is_ousted = isinstance(error, LeaseBusy | LeaseLost)
        is_forced = isinstance(error, KeyboardInterrupt)
        has_skipped = any("inputs are unchanged" in line for line in self.log)  # a stated limit
        excuse = "" if has_skipped and self.promises.remakes_temporary else ".*of failed attempts"
        if asked := re.search(rf"Give --disk (\d+){excuse}", str(error)):
            self.project.budget = int(asked[1])
        # A run that has died on another host still seems to want its jobs for a while.
        hosts = {one.host for one in self.kernel.processes.values() if one.name == "controller"}
        is_contested = "is still out" in str(error) and len(hosts) > 1
        if not (is_full or is_ousted or is_forced or is_contested or asked):
            self.log.append("".join(traceback.format_exception(error)))
            name = self.kernel.process.name.split()[0]
            self.fail(f"promise 1: a {name} crashed: {type(error).__name__}: {error}")
        self.note(f"gives up: {error}")

    def _write_sources(self) -> None:
        for path, text in self._sources.items():
            with open(path, "w") as file:
                file.write(text)

    def _edit_a_source(self) -> None:
        self.note("edits a source")
        before = self.project.expected(self._sources)
        self._sources[SOURCES[0]] = content("edited", [])
        self._write_sources()
        after = self.project.expected(self._sources)
        same = {path for path, _ in before.items() & after.items() if path.startswith("file/")}
        self.promises.remakes_temporary = True
        self.promises.forget(lambda order: bool(order.peers.mates) or order.outputs[0] not in same)

    def _choose_budget(self) -> None:
        """The smallest that Jobyard accepts, or a little more."""
        try:
            options = self.project.options | {"dry_run": True, "quiet": True, "disk": 1}
            self.project.workflow().run(check=False, **options)
        except JobyardError as error:
            smallest = int(re.search(r"Give --disk (\d+)", str(error))[1])
            unforeseen = 700 * ("growth" in self.features)
            self.project.budget = smallest + self.random.choice([0, 100, 300]) + unforeseen
            self.promises.remakes_temporary = bool(unforeseen)  # it may give way to make room

    def _ask_why(self) -> None:
        self.promises.ask_why(self.project.workflow())

    def _jobs(self, *, everything: bool = False) -> list[str]:
        names = []
        for step in self.project.steps:
            parts = [f"{step.name}part[n={n}]" for n in range(3)]
            names += [step.name, *([f"{step.name}split", *parts] * step.scatters)]
        return names if everything else self.random.sample(names, self.random.randint(1, 2))

    def _steer(self, action: str, jobs: list[str]) -> None:
        def main() -> None:
            self.note(f"jobyard {action} {' '.join(jobs)}")
            steering.deliver(Request(action, jobs, "by the user"), None, Reporter())

        self.kernel.spawn("steer", main, host=HOME)

    def _at_some_step(self, candidates: list[Process], act: Callable[[Process], None]) -> None:
        if candidates:
            process = self.random.choice(candidates)
            step = process.steps + self.random.randint(1, self.random.choice([3, 10, 30]))
            process.traps[step] = lambda: act(process)

    def _kill(self, process: Process) -> None:
        self.note(f"kills {process.name} {process.pid % 1000}")
        self.kernel.signal(process, signal.SIGKILL)

    # The blows

    def kill_controller(self) -> None:
        self._at_some_step(self._running("steer", "submit"), self._kill)

    def interrupt_controller(self) -> None:
        for process in self._running():
            self.kernel.signal(process, self.random.choice([signal.SIGINT, signal.SIGTERM]))

    def second_run(self) -> None:
        """It joins the first, or waits for its turn. It may want only some of the same files."""
        targets = [step.output for step in self.project.steps if step.kind == "file"]
        some = self.random.choice([[], [self.random.choice(targets)]])
        some *= "temp" not in self.features  # or it would delete files that the rest still need
        self._start_controller(self.random.choice([HOME, HOME, ELSEWHERE]), targets=some)

    def submit(self) -> None:
        output = f"file/submitted{len(self._submitted)}"
        site = ["--on", "simulated"] * ("cluster" in self.features and self.random.random() < 0.7)
        words = ["--retries", "3", "-i", SOURCES[1], "--output", output, *site]

        def main() -> None:
            self.note(f"jobyard submit {output}")
            submit.main([*words, "make {output} {input}"], standalone_mode=False)
            self._submitted[output] = True

        self._submitted[output] = False
        self.kernel.spawn("submit", main, host=HOME)

    def freeze_controller(self) -> None:
        """For long enough that one on another host takes over; often with a file in its hands."""
        is_aimed = self.random.random() < 0.4

        def freeze(process: Process) -> None:
            calls = (frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe()))
            if is_aimed and {"clean_up_attempt", "discard"}.isdisjoint(calls):
                process.traps.setdefault(process.steps + 1, lambda: freeze(process))
                return
            self.note("freezes")
            process.frozen_until = self.kernel.now + self.random.uniform(28, 40)
            self._start_controller(ELSEWHERE if process.host == HOME else HOME)

        self._at_some_step(self._running(), freeze)

    def kill_worker(self) -> None:
        """Not on the other login host: only a controller there could see that it has died."""
        workers = self.kernel.living(lambda one: one.name == "worker" and one.host != ELSEWHERE)
        if not any(one.host == ELSEWHERE for one in self._running()):
            self._at_some_step(workers, self._kill)

    def kill_job(self) -> None:
        for job in self.kernel.living(lambda one: one.name.startswith(("job", "copy")))[:1]:
            if job.group == job.pid:
                self._kill(job)

    def lose_node(self) -> None:
        node = self.random.choice(NODES)
        for member in self.cluster.running():
            if member.history[-1].node == node:
                self.cluster.end(member, Cause.NODE_LOST)
        self.kernel.kill_all(lambda one: one.host == node)

    def preempt(self) -> None:
        if running := self.cluster.running():
            self.cluster.end(self.random.choice(running), Cause.PREEMPTED)

    def fill_disk(self) -> None:
        self.disk.full_until = self.kernel.now + self.random.choice([0.3, 2, 8, 40])

    def jump_clock(self) -> None:
        host = self.random.choice([HOME, HOME, ELSEWHERE, *NODES])
        self.kernel.skew[host] = self.random.choice([-300, -20, 20, 300, 0])

    def lose_store(self) -> None:
        if not self.kernel.living(lambda one: one.name == "why"):
            self.kernel.kill_all(lambda one: one.name in ("controller", "steer", "submit"))
            for path in sorted(glob.glob(".jobyard/state.db*")):
                os.unlink(path)
            # With it goes the memory of what a deleted file had decided.
            self.promises.remakes_temporary |= "growth" in self.features

    def hold(self) -> None:
        self._steer("hold", self._jobs())

    def release(self) -> None:
        self._steer("release", self._jobs(everything=True))

    def cancel(self) -> None:
        self._steer("cancel", self._jobs())


_BLOWS = (
    *(Story.kill_controller, Story.kill_controller, Story.interrupt_controller),
    *(
        Story.second_run,
        Story.second_run,
        Story.submit,
        Story.freeze_controller,
        Story.kill_worker,
        Story.kill_job,
    ),
    *(Story.lose_node, Story.preempt, Story.fill_disk, Story.jump_clock, Story.lose_store),
    *(Story.hold, Story.release, Story.cancel),
)


class _Terminal:
    encoding = "utf-8"

    def __init__(self, note: Callable[[str], None]) -> None:
        self._note = note

    def write(self, text: str) -> None:
        if text.strip():
            self._note(f"| {text.rstrip()}")

    def flush(self) -> None:
        pass

    def isatty(self) -> bool:
        return False
