"""The joblib back end `"jobyard"`, which importing this module registers."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from functools import cached_property
from operator import call
from typing import Any

from joblib import ParallelBackendBase, register_parallel_backend

from jobyard.executor.pool import Executor


class JoblibBackend(ParallelBackendBase):  # type: ignore[misc]
    """Takes the keywords of `Executor`. Each task is a job, so that a rerun finds it again."""

    default_n_jobs = -1
    supports_retrieve_callback = True

    def __init__(self, nesting_level: int | None = None, **options: Any) -> None:
        super().__init__(nesting_level)
        self._options = options
        self._futures: set[Future[Any]] = set()

    @cached_property
    def _executor(self) -> Executor:
        return Executor(**self._options)

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning")
        n_jobs = n_jobs or self.default_n_jobs
        # With 1, joblib would make the calls in this process.
        return n_jobs if n_jobs > 0 else max(2, self._executor._max_workers + 1 + n_jobs)

    def submit(self, func: Callable[[], object], callback: Callable[[Any], None]) -> Future[Any]:
        future = self._executor.submit(call, func)
        self._futures.add(future)
        future.add_done_callback(self._futures.discard)
        future.add_done_callback(callback)
        return future

    def retrieve_result_callback(self, out: Future[Any]) -> Any:
        return out.result()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        self._executor._connection.cancel(list(self._futures), running=True)


register_parallel_backend("jobyard", JoblibBackend)
