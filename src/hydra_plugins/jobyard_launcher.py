"""Hydra's launcher `jobyard`. Hydra imports this in every application, so it imports little."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.singleton import Singleton
from hydra.core.utils import (
    JobReturn,
    JobStatus,
    configure_log,
    filter_overrides,
    run_job,
    setup_globals,
)
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf, open_dict

_log = logging.getLogger(__name__)
_USUAL = "on", "max_workers", "cores", "memory", "gpus", "time", "retries"

ConfigStore.instance().store(
    group="hydra/launcher",
    name="jobyard",
    node={"_target_": f"{__name__}.JobyardLauncher", **dict.fromkeys(_USUAL), "site_options": {}},
    provider="jobyard",
)


class JobyardLauncher(Launcher):  # type: ignore[misc]
    """Runs each job of a sweep as a call of a `jobyard.Executor`, whose keywords it takes."""

    def __init__(self, **options: Any) -> None:
        plain = OmegaConf.to_object(OmegaConf.create(options))
        assert isinstance(plain, dict)
        self._options = {str(key): value for key, value in plain.items() if value is not None}

    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        self._context, self._task, self._config = hydra_context, task_function, config

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        from jobyard import Executor

        setup_globals()
        configure_log(self._config.hydra.hydra_logging, self._config.hydra.verbose)
        Path(str(self._config.hydra.sweep.dir)).mkdir(parents=True, exist_ok=True)
        _log.info(f"Launching {len(job_overrides)} jobs with Jobyard")
        futures = []
        with Executor(**self._options) as pool:
            for number, overrides in enumerate(job_overrides, initial_job_idx):
                _log.info(f"\t#{number} : {' '.join(filter_overrides(overrides))}")
                config = self._context.config_loader.load_sweep_config(self._config, [*overrides])
                with open_dict(config):
                    config.hydra.job.id = config.hydra.job.num = number
                state = Singleton.get_state()
                futures.append(pool.submit(hydra_job, self._context, self._task, config, state))
        return [
            error.result if isinstance(error := one.exception(), TaskFailed) else one.result()
            for one in futures
        ]


class TaskFailed(Exception):
    """Fails a job, so that its policy applies. Hydra itself only returns a failure."""

    def __init__(self, result: JobReturn) -> None:
        super().__init__(repr(result._return_value))
        self.result = result


def hydra_job(
    context: HydraContext, task: TaskFunction, config: DictConfig, singletons: Any
) -> JobReturn:
    Singleton.set_state(singletons)
    setup_globals()
    result = run_job(task, config, "hydra.sweep.dir", "hydra.sweep.subdir", context)
    if result.status is JobStatus.FAILED:
        raise TaskFailed(result) from result._return_value
    return result
