"""The container that a process names, as the software of a rule."""

from __future__ import annotations

import os
from typing import Final

from jobyard.formats.htcondor.commands import Commands
from jobyard.formats.htcondor.program import URL, Program
from jobyard.formats.htcondor.reading import MissingFile
from jobyard.formats.software_settings import read_software
from jobyard.model.errors import JobyardError
from jobyard.model.files import normal_path
from jobyard.model.software import Software

_REGISTRIES: Final = ("docker", "oras", "library", "shub")  # what a container runtime can pull


def read_container(commands: Commands, program: Program) -> Software | None:
    if not (key := commands.image_command):
        if program.universe in ("container", "docker"):
            problem = f"the {program.universe} universe needs an image"
            raise JobyardError(problem, f"Add `{program.universe}_image = IMAGE`.")
        return None
    image = commands.macros.value(key).strip().strip('"').removeprefix("file://")
    if "docker" in key:
        image = image.removeprefix("docker://")
    elif url := URL.match(image):
        if url[1].lower() not in _REGISTRIES:
            commands.require_htcondor(key, f"only HTCondor can fetch the image {image}")
    elif not os.path.isabs(image):  # the nodes may have an absolute one that this machine lacks
        image = os.path.join(".", normal_path(os.path.join(program.initialdir, image)))
        if not os.path.exists(image):
            remedy = "Build it first, or write docker://NAME for a registry's image."
            raise MissingFile(f"there is no image '{image}'", remedy, commands.place_of(key))
    software = read_software(container=image)
    assert software
    software.mounts = (*program.needs(), *map(_nearest_folder, program.written()))
    return software


def _nearest_folder(path: str) -> str:
    """The folder in which the path is made, with any folders that it lacks."""
    while not os.path.isdir(path):
        path = os.path.dirname(path) or "."
    return path
