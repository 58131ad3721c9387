"""The file that says where the controller listens, and holds the run's secret."""

from __future__ import annotations

import os
from typing import Final

import msgspec

from jobyard.model.errors import JobyardError
from jobyard.model.files import STATE_FOLDER
from jobyard.system import atomic
from jobyard.system.files import remove

CONTACT: Final = f"{STATE_FOLDER}/contact.json"
_DRAFT: Final = f"{CONTACT}.part"
_VERSION: Final = 1


class _ContactVersion(msgspec.Struct, frozen=True, kw_only=True):
    version: int = _VERSION


class Contact(_ContactVersion, frozen=True):
    addresses: tuple[str, ...]
    port: int
    secret: str  # a key and its certificate, as PEM
    user: str = ""

    def __repr__(self) -> str:
        return f"Contact({self.addresses}, {self.port})"


def files() -> list[str]:
    """The files that a sandboxed pilot must be given."""
    return [CONTACT]


def forget() -> None:
    """Remove the secret. The next controller makes a new one."""
    remove(CONTACT)
    remove(_DRAFT)


def read(path: str = CONTACT) -> Contact:
    try:
        with open(path, "rb") as file:
            data = file.read()
        if (version := msgspec.json.decode(data, type=_ContactVersion).version) != _VERSION:
            raise JobyardError(
                f"this contact file has version {version}, and this Jobyard reads {_VERSION}",
                "Use the same version of Jobyard for the controller and its pilots.",
                path,
            )
        return msgspec.json.decode(data, type=Contact)
    except OSError as error:
        raise JobyardError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, msgspec.DecodeError):
        raise JobyardError(f"{path} is not a contact file") from None


def write(contact: Contact) -> None:
    os.makedirs(STATE_FOLDER, exist_ok=True)
    remove(_DRAFT)
    with open(os.open(_DRAFT, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(msgspec.json.encode(contact) + b"\n")
        file.flush()
        os.fsync(file.fileno())  # a sandboxed pilot could never learn a new secret
    atomic.rename(_DRAFT, CONTACT)
