"""The disk budget and the real scheduler, on a virtual clock."""

from itertools import permutations

from hypothesis import given, settings
from hypothesis import strategies as st

from jobyard.model.job import LOCAL, Job, Rule
from jobyard.model.outcome import Cause, Outcome
from jobyard.model.policy import Policy
from jobyard.model.records import JobRecord, State
from jobyard.model.resources import Resources
from jobyard.model.units import format_size_at_least, parse_size
from jobyard.plan.graph import Graph
from jobyard.schedule.capacity import Capacity
from jobyard.schedule.disk import DiskBudget
from jobyard.schedule.disk_queue import DiskQueue
from jobyard.schedule.scheduler import Scheduler
from jobyard.schedule.simulation import Simulation, VirtualDisk
from jobyard.schedule.task import Task


class World:
    """Jobs and a disk that outlast a run."""

    def __init__(self):
        self.graph, self.sizes = Graph([], {}, set()), {}
        self.disk = VirtualDisk(self.graph, self.sizes)
        self.tasks, self.seconds, self.failures, self.turns = {}, {}, {}, {}

    def add(
        self, inputs, sizes, *, seconds=1, failures=0, cores=1, site=LOCAL, priority=None, group=""
    ):
        name, graph = f"j{len(self.tasks)}", self.graph
        outputs = {f"{name}.{n}": size for n, size in enumerate(sizes)}
        parents = tuple({graph.producers[path]: None for path in inputs})
        job = Job(name, Rule(name), tuple(inputs), tuple(outputs), parents=parents)
        job.rule.priority, job.rule.group = priority, group
        graph.jobs.append(job)
        graph.producers.update(dict.fromkeys(outputs, job))
        graph.temporary.update(outputs)
        self.sizes.update(outputs)
        self.seconds[job], self.failures[job] = seconds, failures
        record = JobRecord(len(self.tasks), name, name, seconds=seconds)
        self.tasks[job] = Task(job, record, Policy(retries=1), site, resources=Resources(cores))
        return list(outputs)

    def pipe(self, inputs, sizes, **traits):
        """A reader for the last job, which starts with it."""
        graph, writer = self.graph, self.graph.jobs[-1]
        writer.outputs += (pipe := f"{writer.id}.pipe",)
        graph.producers[pipe], self.sizes[pipe] = writer, 0
        graph.temporary.add(pipe)
        traits |= {"site": self.tasks[writer].site, "group": writer.rule.group}
        made = self.add([*inputs, pipe], sizes, **traits)
        graph.pipelines.update(dict.fromkeys(pair := (writer, graph.jobs[-1]), pair))
        return made

    def states(self):
        return {job: task.record.state for job, task in self.tasks.items()}

    def budget(self, limit, cores=2):
        budget = DiskBudget(limit, self.disk, cores)
        budget.turns = self.turns
        budget.plan(self.graph, [j for j, s in self.states().items() if s is not State.DONE], ())
        return budget

    def start(self, budget, cores=3, *, keep_going=True, leads=False):
        scheduler = Scheduler(Capacity(cores, places={"cluster": 3}), keep_going=keep_going)
        disk_queue = DiskQueue(budget, self.graph, leads=leads)
        for job in budget.steps:
            old = self.tasks[job]
            self.tasks[job] = Task(job, old.record, old.policy, old.site, resources=old.resources)
        scheduler.add(self.graph, [self.tasks[job] for job in budget.steps], {}, disk_queue)
        return Simulation(scheduler, self.disk, self._attempt)

    def _attempt(self, task):
        job = task.job
        assert all(path in self.disk.files for path in job.inputs)
        self.failures[job] -= 1
        cause, code = (Cause.EXIT_CODE, 1) if self.failures[job] >= 0 else (Cause.SUCCESS, 0)
        return Outcome(cause, code, wall=self.seconds[job])


@st.composite
def worlds(draw, most=10, failures=(0, 0, 0, 0, 1, 2), pipes=True):
    world = World()
    files, sizes = [], st.lists(st.integers(0, 50), max_size=2)
    for _ in range(draw(st.integers(1, most))):
        inputs = st.lists(st.sampled_from(files), max_size=3, unique=True) if files else st.just([])
        made = world.add(
            draw(inputs),
            draw(sizes),
            seconds=draw(st.integers(0, 5)),
            failures=draw(st.sampled_from(failures)),
            cores=draw(st.integers(1, 2)),
            site=draw(st.sampled_from([LOCAL, "cluster"])),
            priority=draw(st.sampled_from([None, None, 1])),
            group=draw(st.sampled_from(["", "", "a", "b"])),
        )
        if pipes and draw(st.integers(0, 3)) == 3:
            made += world.pipe(draw(inputs), draw(sizes))
        files = files + made
    return world


def finish(simulation):
    for _ in range(1000):
        if not simulation.step():
            assert not simulation.scheduler.is_busy, "deadlock"
            return
    raise AssertionError("it never ends")


@settings(max_examples=200, deadline=None, derandomize=True)
@given(worlds(), st.integers(0, 40), st.integers(3, 5), st.booleans(), st.booleans())
def test_an_accepted_budget_is_never_exceeded_and_never_deadlocks(
    world, slack, cores, keep_going, leads
):
    limit = world.budget(0).needed + slack
    budget = world.budget(limit)
    assert budget.needed <= limit
    doomed = any(failures > 1 for failures in world.failures.values())
    simulation = world.start(budget, cores, keep_going=keep_going, leads=leads)
    finish(simulation)
    assert world.disk.peak <= limit
    states = world.states()
    assert (State.FAILED in states.values()) == doomed
    for job, state in states.items():
        could_run = all(states[parent] is State.DONE for parent in job.parents)
        could_run &= job not in world.graph.pipelines  # its mate may be the one that failed
        if state is State.WAITING and could_run and keep_going:
            assert doomed and simulation.scheduler.dispatcher.disk_queue.stalled

    # The same budget does for the rest, with what the failures have left on the disk.
    world.failures = dict.fromkeys(world.failures, 0)
    budget = world.budget(limit)
    assert budget.needed <= limit
    finish(world.start(budget, cores))
    assert set(world.states().values()) == {State.DONE}
    assert world.disk.peak <= limit and not world.disk.files


@settings(max_examples=100, deadline=None, derandomize=True)
@given(worlds(failures=(0, 1)), st.integers(0, 20), st.data())
def test_a_hold_in_mid_run_breaks_nothing(world, slack, data):
    limit = world.budget(0).needed + slack
    simulation = world.start(world.budget(limit))
    scheduler = simulation.scheduler
    held = scheduler.tasks[data.draw(st.sampled_from(list(scheduler.tasks)))]
    for _ in range(data.draw(st.integers(0, 4))):
        simulation.step()
    scheduler.stop(held, State.HELD, "held", by_user=True)
    finish(simulation)
    scheduler.release(held, "released", {}, by_user=True)
    finish(simulation)
    assert set(world.states().values()) == {State.DONE} and world.disk.peak <= limit


@settings(max_examples=40, deadline=None, derandomize=True)
@given(worlds(most=6, pipes=False))
def test_on_small_graphs_the_smallest_budget_is_the_least_possible(world):
    def peak(order):
        live, highest = {}, 0
        for place, job in enumerate(order):
            if not set(job.parents) <= set(order[:place]):
                return float("inf")
            live |= {path: world.sizes[path] for path in job.outputs}
            highest = max(highest, sum(live.values()))
            live = {p: n for p, n in live.items() if any(p in j.inputs for j in order[place + 1 :])}
        return highest

    assert world.budget(0).needed == min(map(peak, permutations(world.graph.jobs)))


def test_small_early_files_leave_room_for_all_cores_later():
    world = World()
    for _ in range(200):
        world.add(world.add(world.add([], [1]), [50], seconds=10), [])
    makespan = world.start(world.budget(210, 4), 4).run()
    assert world.disk.peak <= 210 and makespan <= 1.1 * 200 * 12 / 4


@given(st.integers(0, 1 << 55))
def test_the_budget_that_is_named_is_enough(size):
    assert size <= parse_size(format_size_at_least(size)) <= size * 1.011
