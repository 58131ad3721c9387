"""Start a runner on two processes, make its calls, check them and stop: RUNNER CALLS."""

from __future__ import annotations

import os
import re
import sys
import time
from pathlib import Path

import numpy


def work(number):
    return int(numpy.arange(number % 50).sum())


def gather(submit, calls):
    return [future.result() for future in [submit(number) for number in range(calls)]]


def process_pool(calls):
    from concurrent.futures import ProcessPoolExecutor

    with ProcessPoolExecutor(2) as pool:
        return gather(lambda number: pool.submit(work, number), calls)


def executor(calls):
    from jobyard import Executor

    with Executor(2) as pool:
        return gather(lambda number: pool.submit(work, number), calls)


def dask(calls):
    from distributed import Client

    with Client(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    ) as pool:
        return pool.gather(pool.map(work, range(calls)))


def parsl(calls):
    import parsl

    pool = parsl.HighThroughputExecutor(max_workers_per_node=2, address="127.0.0.1")
    with parsl.load(parsl.Config(executors=[pool], usage_tracking=0, initialize_logging=False)):
        app = parsl.python_app(lambda number: int(__import__("numpy").arange(number % 50).sum()))
        return gather(app, calls)


def rule(calls, function=work):
    from jobyard import Workflow, expand

    wf = Workflow()

    @wf.rule("call", output="out/{n}")
    def call(job):
        job.output[0].write_text(str(function(int(job.wildcards.n))))

    wf.target(paths := expand("out/{n}", n=range(calls)))
    wf.run(cores=2, quiet=True)
    return [int(Path(path).read_text()) for path in paths]


def rule_that_imports(calls):
    """An import that cannot be foreseen is made by each job."""
    return rule(calls, lambda number: int(__import__("numpy").arange(number % 50).sum()))


def queued(calls):
    """Note the controller's peak memory with all calls queued behind one, and cancel them."""
    from jobyard import Executor
    from jobyard.store.lease import Lease

    def block():
        while not os.path.exists("memory"):
            time.sleep(0.1)

    with Executor(1) as pool:
        pool.options(priority=1).submit(block)
        for number in range(calls):
            pool.submit(work, number)
        pool.options(cores=2).submit(work, 0).exception()  # refused, once all before it are read
        status = Path(f"/proc/{Lease.holder().pid}/status").read_text()
        Path("memory").write_text(str(int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024))
        pool.shutdown(cancel_futures=True)


if __name__ == "__main__":
    size = int(sys.argv[2])
    results = globals()[sys.argv[1]](size)
    assert sys.argv[1] == "queued" or results == [work(number) for number in range(size)]
