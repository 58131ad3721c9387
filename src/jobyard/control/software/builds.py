"""Build each environment, and fetch each image, in one job that its users wait for.

That job joins the graph only once others are known to need it, and is no part of their
fingerprints. So a cache that was emptied costs nothing until something has to run.
"""

from __future__ import annotations

import os
import shutil
from typing import TYPE_CHECKING, Final

from msgspec import structs

from jobyard.control.software.layers import conda_key, image_key
from jobyard.model.errors import JobyardError
from jobyard.model.job import LOCAL, Job, Rule, Setting
from jobyard.model.layout import SOFTWARE
from jobyard.model.software import Software
from jobyard.model.tables import Table
from jobyard.plan.graph import Graph

if TYPE_CHECKING:
    from jobyard.sites.settings import SiteSettings

RULE: Final = "software"
_APPTAINERS: Final = ("apptainer", "singularity")
_DOCKERS: Final = ("podman", "docker")
_CONDAS: Final = ("micromamba", "mamba", "conda")


class _Build(Rule):
    """The rule of the jobs that build software.

    Its layers do the work, as they would for any job that found the cache empty.
    """

    site = LOCAL  # compute nodes often cannot reach a package's server

    def command(self, job: Job, setting: Setting) -> str:
        return f": # builds {job.details}, unless it is there"


def add(graph: Graph, pending: dict[Job, str], users: list[Job]) -> list[Job]:
    """Have these jobs wait for the builds of their software.

    Returns the builds that are new to the graph.
    """
    by_rule: dict[Rule, Job | None] = {}
    new = []
    for job in users:
        if job.rule not in by_rule:
            by_rule[job.rule] = build = _build_for(job.rule)
            if build and graph.builds.setdefault(build.id, build) is build:
                pending[build] = f"it is not built yet, and {job.id} needs it"
                new.append(build)
        if (build := by_rule[job.rule]) and graph.builds[build.id] not in job.parents:
            job.parents += (graph.builds[build.id],)
    graph.jobs[:0] = new
    return new


def _build_for(rule: Rule) -> Job | None:
    software = rule.software
    if not software or not software.is_built_ahead or not (name := _absent(software)):
        return None
    own = _Build(RULE, rule.place)
    own.software = structs.replace(software, variables={}, is_built_ahead=False)
    return Job(f"{RULE}[{name}]", own, details=name)


def fit_software(rule: Rule, software: Software, site: SiteSettings) -> None:
    from jobyard.backends.transport import LocalTransport

    if software.container and hasattr(site.options, "image"):
        image = software.container.removeprefix("docker://")
        site.add_rule(rule.name, Table({"image": image}, rule.place), ())
        software.site_starts_image = True
    is_far = site.common.storage or (site.common.host and not site.common.shared_files)
    if is_far or site.backend_class(site.options, LocalTransport()).carries_files:
        software.is_built_ahead = False
    elif software.container:
        tools = _runtimes(software.container)
        software.is_built_ahead = not software.site_starts_image and any(map(shutil.which, tools))
    else:
        software.is_built_ahead = any(map(shutil.which, _tools("JOBYARD_CONDA", _CONDAS)))


def check_tools(software: Software, place: str) -> None:
    """Refuse software that this machine has no program to set up."""
    if software.modules:  # a module may bring the program
        return
    if software.container:
        needed, tools = f"the image {software.container}", _runtimes(software.container)
    elif software.conda and (not software.definition or _absent(software)):
        needed, tools = f"the environment {software.conda}", _tools("JOBYARD_CONDA", _CONDAS)
        tools += tuple(filter(None, map(os.environ.get, ("MAMBA_EXE", "CONDA_EXE"))))
    else:
        return
    if not any(map(shutil.which, tools)):
        problem = f"{needed} needs {' or '.join(tools)}, which this machine lacks"
        raise JobyardError(problem, "Put it on PATH, or run with --on SITE.", place)


def _runtimes(image: str) -> tuple[str, ...]:
    """The programs that container.sh would try for an image."""
    if "://" in image:
        able = _APPTAINERS + _DOCKERS * image.startswith("docker://")
    elif "-archive:" not in image and _is_ready_to_run(image):
        able = _APPTAINERS
    else:
        able = _DOCKERS if image.startswith("localhost/") else _APPTAINERS + _DOCKERS
    return _tools("JOBYARD_CONTAINER_RUNTIME", able)


def _tools(variable: str, usual: tuple[str, ...]) -> tuple[str, ...]:
    return (os.environ[variable],) if os.environ.get(variable) else usual


def _absent(software: Software) -> str:
    """The name of what is yet to be built or fetched, if anything is."""
    cache, image = os.environ.get("JOBYARD_SOFTWARE_CACHE") or SOFTWARE, software.container
    if software.definition and not os.path.exists(f"{cache}/conda-{conda_key(software)}"):
        return f"{software.conda} in {image}" if image else software.conda
    if not image or _is_ready_to_run(image):
        return ""
    runtimes = map(os.path.basename, _runtimes(image))
    fetched = any(os.path.exists(f"{cache}/{name}-{image_key(software)}") for name in runtimes)
    return "" if fetched else image


def _is_ready_to_run(image: str) -> bool:
    is_path = image.startswith(("/", "./", "../")) or image.endswith((".sif", ".simg", ".img"))
    return is_path and "://" not in image
