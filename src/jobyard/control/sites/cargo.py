"""Load and unload a job's `Cargo`."""

from __future__ import annotations

import os

from msgspec import structs

from jobyard.model.cargo import Cargo, arrival
from jobyard.model.files import STATE_FOLDER
from jobyard.worker.outputs import remove_quietly


def load_cargo(cargo: Cargo) -> Cargo:
    """What is missing is left out, for the job to complain of."""
    needs = tuple(filter(os.path.exists, cargo.needs))
    for path in needs:
        if (link := arrival(cargo.folder, path)) != path:
            os.makedirs(os.path.dirname(link), exist_ok=True)
            os.symlink(os.path.realpath(path), link)
    return structs.replace(cargo, needs=needs)


def unload_cargo(cargo: Cargo) -> None:
    """Safe to repeat. If it fails, what has not been moved stays in the cargo's folder."""
    waiting = [(f"{cargo.folder}/{number}", place) for number, place in enumerate(cargo.places)]
    while waiting:
        arrived, place = waiting.pop()
        if os.path.islink(arrived) or not os.path.exists(arrived):
            continue
        os.makedirs(os.path.dirname(place) or ".", exist_ok=True)
        if os.path.isdir(arrived):
            os.makedirs(place, exist_ok=True)
            names = set(os.listdir(arrived)) - {STATE_FOLDER}
            waiting += ((f"{arrived}/{name}", f"{place}/{name}") for name in names)
        elif os.path.exists(place) and not os.path.isfile(place):  # a folder, or /dev/null
            if os.path.isdir(place):
                raise IsADirectoryError(f"{place} is a folder")
        else:
            draft = os.path.join(os.path.dirname(place), f".{os.path.basename(cargo.folder)}.part")
            if os.stat(arrived).st_dev != os.stat(os.path.dirname(draft) or ".").st_dev:
                import shutil

                arrived = shutil.copy2(arrived, draft)
            os.replace(arrived, place)
    remove_quietly(cargo.folder)
    remove_quietly(f"{cargo.folder}.in")
