"""Find installed Python packages and editable installs, without starting their Python."""

from __future__ import annotations

import contextlib
import os
import re
import zlib
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Final

from jobyard.model.references import Reference, References, Role
from jobyard.plan.references.probe import FileProbe

SITE_FOLDERS: Final = ("site-packages", "dist-packages")
_METADATA: Final = re.compile(r"([^-]+)-([^-]+).*\.(?:dist|egg)-info")
_METADATA_FILES: Final = ("/METADATA", "/PKG-INFO", "/RECORD", "")
_MAPPING: Final = re.compile(r"^MAPPING\b.*", re.MULTILINE)


class PackageFolder:
    """A `site-packages` folder, and what is installed in it."""

    def __init__(self, path: str, probe: FileProbe) -> None:
        self.path = path
        self._probe = probe
        self._names = probe.names_in(path)
        self._modules = {name.partition(".")[0] for name in self._names}

    def version_of(self, module: str) -> tuple[str, str] | None:
        """Give the version of the package with this top-level module, and a file that shows it."""
        if module not in self._modules:
            return None
        own = self._metadata.get(module.lower())
        if matches := [own] if own else self._metadata_by_module.get(module):
            files = (f"{self.path}/{matches[0][0]}{name}" for name in _METADATA_FILES)
            return "+".join(one[2] for one in matches), next(filter(self._probe.is_file, files), "")
        file = self._probe.file
        state = file(f"{self.path}/{module}/__init__.py") or file(f"{self.path}/{module}.py")
        return (state.contents, state.path) if state else None

    @cached_property
    def editable(self) -> list[Reference]:
        """The folders that it adds to the path. One with a `runner` is that module's own."""
        found: list[Reference] = []
        for name in self._names:
            is_finder = name.startswith("__editable__") and name.endswith("_finder.py")
            if (is_finder or name.endswith(".pth")) and self._probe.is_file(
                path := f"{self.path}/{name}"
            ):
                read = partial(_read_finder if is_finder else _read_path_file, path)
                found += self._probe.scan(path, str(self._probe.stamp(path)), read).references
        return found

    @cached_property
    def _metadata(self) -> dict[str, re.Match[str]]:
        matches = filter(None, map(_METADATA.fullmatch, self._names))
        return {match[1].lower(): match for match in matches}

    @cached_property
    def _metadata_by_module(self) -> dict[str, list[re.Match[str]]]:
        """The packages' metadata by module, whose name may differ, as `yaml` is in PyYAML."""
        listing = str(zlib.crc32(ascii(self._names).encode()))
        scan = self._probe.scan(self.path, listing, lambda: ("", tuple(self._read_records())))
        found: dict[str, list[re.Match[str]]] = {}
        for one in scan.references:  # several packages may share a module
            found.setdefault(one.word, []).append(self._metadata[one.runner])
        return found

    def _read_records(self) -> Iterator[Reference]:
        for package, match in self._metadata.items():
            with contextlib.suppress(OSError):
                text = Path(self.path, match[0], "RECORD").read_text(errors="replace")
                for module in sorted(set(re.findall(r"^(\w+)[/.]", text, re.MULTILINE))):
                    yield Reference(Role.IMPORT, module, package)


def package_folders(prefix: str, probe: FileProbe) -> list[str]:
    """The package folders of the environment that is installed at `prefix`."""
    names = probe.names_in(f"{prefix}/lib")
    return [f"{prefix}/lib/{name}/site-packages" for name in names if name.startswith("python3")]


def _read_path_file(path: str) -> tuple[str, References]:
    lines = (line.strip() for line in Path(path).read_text(errors="replace").splitlines())
    folders = (line for line in lines if line and not line.startswith(("#", "import ", "import\t")))
    here = os.path.dirname(path)
    return "", tuple(Reference(Role.IMPORT_FOLDER, os.path.join(here, one)) for one in folders)


def _read_finder(path: str) -> tuple[str, References]:
    """Read the table of modules by which setuptools installs a project that has no `src` folder."""
    table = "".join(_MAPPING.findall(Path(path).read_text(errors="replace")))
    pairs = re.findall(r"'(\w+)': '([^']+)'", table)
    return "", tuple(Reference(Role.IMPORT_FOLDER, folder, name) for name, folder in pairs)
