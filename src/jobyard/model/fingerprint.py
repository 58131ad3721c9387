"""What decides a job's result, and how two such things differ."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Container, Mapping
from typing import Final

from msgspec import Struct, structs

from jobyard.model.errors import abridge
from jobyard.model.provenance import without_secret_change

UNDECIDED: Final = "?"  # stands for the digest of something that is yet to be rebuilt
ORDER_OF: Final = "the order of "  # starts a condition that goes with the one that it names
# A job has a stand-in for the files that Jobyard must not move or cannot see. A condition that
# starts with `NAME_OF` lists them, one on each line.
STAND_INS: Final = ".snakemake/jobyard"
NAME_OF: Final = "the name of "
UNSEEN_SOURCE: Final = "a source"  # in place of a stand-in, for such files that no job makes
WILDCARDS: Final = "a wildcard's value"  # the condition that has those which the code uses
NAMED: Final = "the output "  # starts the name of an own file that a job makes; see `NamedDigests`
_SYSTEM: Final = ("/bin/", "/sbin/", "/lib/", "/usr/", "/System/")
_VARIABLE: Final = "$"  # starts the conditions that stand for environment variables
_IN_SCRIPT: Final = "$$"  # starts those of them that were found in the job's own files


class Fingerprint(Struct, array_like=True, gc=False):
    """What a job's result is made from. Jobs share the mappings, so replace one to change it."""

    code: str
    params: dict[str, str]
    inputs: dict[str, str]  # path to digest
    after: dict[str, str]  # job id to the version of its result
    # Each of these is None in a record that is older than the field; see `completed_from`.
    conditions: dict[str, str] | None = None  # see `Rule.conditions`
    own_files: dict[str, str] | None = None  # the undeclared files that it names or imports
    # Installed programs, and "package NAME", to a digest or a version, a space, and the path.
    programs: dict[str, str] | None = None

    @property
    def conditions_of_rule(self) -> dict[str, str]:
        """The conditions that `Rule.conditions` gave, for which no file is read."""
        return {k: v for k, v in (self.conditions or {}).items() if not k.startswith(_IN_SCRIPT)}

    @property
    def undecided(self) -> set[str]:
        """The files and prerequisites that are yet to be rebuilt."""
        parts = self.inputs, self.after, self.own_files or {}
        return {name for part in parts for name, digest in part.items() if digest == UNDECIDED}

    def change_since(self, old: Fingerprint) -> str:
        """Why a result made under `old` is stale, or nothing if it is not known to be."""
        if self == old:
            return ""
        change = (
            _names_changed("input", old.inputs, self.inputs)
            or _names_changed("parameter", old.params, self.params)
            or _parameter_changed(_named_params(old), _named_params(self))
            or _parameter_changed(old.params, self.params)
            or ("its code changed" if self._has_other_code(old) else "")
            or _conditions_changed(old.conditions, self.conditions)
            or _values_changed("input {} changed", old.inputs, self.inputs)
            or _values_changed("{} changed", old.own_files or {}, self.own_files or {})
            or _prerequisites_replaced(old.after, self.after)
            or _values_changed("prerequisite {} has a new result", old.after, self.after)
        )
        if STAND_INS in change:
            for name, files in ((old.conditions or {}) | (self.conditions or {})).items():
                if name.startswith(NAME_OF) and is_stand_in(path := name.removeprefix(NAME_OF)):
                    change = change.replace(path, abridge(files.split("\n")))
        return change

    def _has_other_code(self, old: Fingerprint) -> bool:
        """Whether the code differs in more than the names of wildcards whose values are known."""
        if self.code != old.code and WILDCARDS in (old.conditions or ()):
            return _without_wildcard_names(self.code) != _without_wildcard_names(old.code)
        return self.code != old.code

    def inputs_changed_since(self, old: Fingerprint) -> list[str]:
        """List the inputs that both fingerprints have, and that are known to differ."""
        return [
            path
            for path, digest in self.inputs.items()
            if digest != UNDECIDED and digest != old.inputs.get(path, digest)
        ]

    def programs_changed_since(self, old: Fingerprint) -> dict[str, str]:
        """The programs and packages that are no longer the same, each with what it is now.

        One that has only moved is the same. The operating system's own may change freely.
        """
        changed = {}
        for name, now in (self.programs or {}).items():
            before = (old.programs or {}).get(name, now)
            (version, _, path), (earlier, _, was_at) = now.partition(" "), before.partition(" ")
            if version != earlier and not (is_system_path(path) and is_system_path(was_at)):
                changed[name] = version
        return changed

    def doubt_programs(self, names: Container[str]) -> None:
        """Note that the job may have met other versions of these. No later one then matches."""
        self.programs = {
            name: UNDECIDED + one.lstrip(UNDECIDED) if name in names else one
            for name, one in (self.programs or {}).items()
        }

    def completed_from(self, new: Fingerprint) -> Fingerprint:
        """This one, with whatever it did not record taken from `new`.

        That is a field that it is too old to have, or a file or program that was not there. So
        an upgrade reruns nothing, and the next change counts.
        """
        return structs.replace(
            self,
            conditions=new.conditions if self.conditions is None else self.conditions,
            own_files=_completed(self.own_files, new.own_files),
            programs=_completed(self.programs, new.programs),
        )


def is_stand_in(path: str) -> bool:
    return f"{STAND_INS}/" in path


def word_of(name: str) -> str:
    """The path or pattern of the outputs for which an own file's name stands, if it does."""
    return name.removeprefix(NAMED).partition("\n")[0] if name.startswith(NAMED) else ""


def real_names(path: str, conditions: Mapping[str, str] | None) -> list[str]:
    """The files that a job's input or output stands for. Most stand for themselves."""
    return (conditions or {}).get(NAME_OF + path, "").splitlines() or [path]


def is_system_path(path: str) -> bool:
    """Whether a file is in the folders that the operating system updates by itself."""
    return path.startswith(_SYSTEM) and not path.startswith("/usr/local/")


def variable_digest(name: str, value: str) -> str:
    """What is stored in place of a variable's value, which may be a secret."""
    from hashlib import sha256

    return sha256(f"{name}={value}".encode(errors="surrogateescape")).hexdigest()[:32]


def variable_conditions(values: Mapping[str, str], *, in_script: bool = False) -> dict[str, str]:
    """The conditions that stand for environment variables. Give those that are set."""
    mark = _IN_SCRIPT if in_script else _VARIABLE
    return {mark + name: variable_digest(name, values[name]) for name in sorted(values)}


def _completed(old: dict[str, str] | None, new: dict[str, str] | None) -> dict[str, str] | None:
    if new and UNDECIDED in new.values():
        new = {name: value for name, value in new.items() if value != UNDECIDED}
    return new | old if old and new else old or new


def _conditions_changed(old: Mapping[str, str] | None, new: Mapping[str, str] | None) -> str:
    if old is None or new is None:
        return ""
    for name in {**new, **old}:
        if old.get(name) != new.get(name) and not _is_undecided(name, old, new):
            if name.startswith(_VARIABLE):
                how = "was set" if name not in old else "changed" if name in new else "was unset"
                return f"variable {name.lstrip(_VARIABLE)} {how}"
            how = "was added" if name not in old else "changed" if name in new else "was removed"
            return f"{name} {how}"
    return ""


def _is_undecided(name: str, *sides: Mapping[str, str]) -> bool:
    return any(UNDECIDED in (one.get(name), one.get(name.removeprefix(ORDER_OF))) for one in sides)


def _names_changed(noun: str, old: Mapping[str, str], new: Mapping[str, str]) -> str:
    if added := [name for name in new if name not in old]:
        return f"{noun} {abridge(added)} was added"
    if removed := [name for name in old if name not in new]:
        return f"{noun} {abridge(removed)} was removed"
    return ""


def _prerequisites_replaced(old: Mapping[str, str], new: Mapping[str, str]) -> str:
    """One that has another name and the same result has only been renamed."""
    if old.keys() == new.keys():
        return ""
    gone = Counter(version for name, version in old.items() if name not in new)
    come = Counter(version for name, version in new.items() if name not in old)
    del come[UNDECIDED]
    return "" if len(old) == len(new) and come <= gone else _names_changed("prerequisite", old, new)


def _without_wildcard_names(code: str) -> str:
    return re.sub(r"(\{\{)|(\{wildcards)(?:\.\w+|\[\w+\])", r"\1\2", code)


def _named_params(fingerprint: Fingerprint) -> dict[str, str]:
    """A Snakefile's parameters, of which only the conditions have the names."""
    return {
        name.removeprefix("params."): value
        for name, value in (fingerprint.conditions or {}).items()
        if name.startswith("params.") and value != UNDECIDED
    }


def _parameter_changed(old: Mapping[str, str], new: Mapping[str, str]) -> str:
    for name, value in new.items():
        if value != old.get(name, value):
            values = f" from {old[name]} to {value}" * (max(len(value), len(old[name])) <= 60)
            return without_secret_change(f"parameter {name} changed{values}")
    return ""


def _values_changed(message: str, old: Mapping[str, str], new: Mapping[str, str]) -> str:
    changed = [
        name.partition("\n")[0]
        for name, value in new.items()
        if value != old.get(name, value) and UNDECIDED not in (value, old[name])
    ]
    return message.format(abridge(changed)) if changed else ""
