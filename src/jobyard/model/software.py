"""The software in which a rule's jobs run."""

from __future__ import annotations

from typing import Final

from msgspec import Struct

IMAGE: Final = "software container"  # the parameter that describes it


class Software(Struct):
    variables: dict[str, str] = {}
    modules: tuple[str, ...] = ()
    conda: str = ""  # a name, a prefix, or the path of the `definition`
    definition: bytes = b""
    container: str = ""
    image_file: str = ""  # the file that `container` names, if it names one
    mounts: tuple[str, ...] = ()  # what the container must see besides the job's declared files
    described: dict[str, str] = {}  # as the fingerprint holds it, among the parameters
    is_built_ahead: bool = True  # by a job on this machine, rather than by the first on each node
    site_starts_image: bool = False  # so the job is in its container already
