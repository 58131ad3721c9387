"""Turn a table of settings into a typed struct, with errors that a person can act on."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from jobyard.model.errors import JobyardError, suggest
from jobyard.model.units import parse_duration, parse_size

T = TypeVar("T", bound=msgspec.Struct)


class Size(int):
    """The type of a field in bytes that users write like `1.5G`."""


class Duration(float):
    """The type of a field in seconds that users write like `1h30m`."""


class Table(dict[str, Any]):
    """A table of settings that remembers where each key was written."""

    def __init__(
        self,
        values: Mapping[str, Any] | None = None,
        place: str = "",
        places: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(values or {})
        self.place = place
        self.places = dict(places or {})

    def place_of(self, key: str) -> str:
        return self.places.get(key, self.place)

    def overridden_by(self, other: Table) -> Table:
        places = {key: table.place_of(key) for table in (self, other) for key in table}
        return Table({**self, **other}, other.place or self.place, places)


def read_table(table: Table, kind: type[T]) -> T:
    """Convert a table to a typed struct.

    Text converts to numbers and booleans, so that values from `-o KEY=VALUE` work too.
    """
    fields = {field.name: field for field in msgspec.structs.fields(kind)}
    values = {}
    for key, value in table.items():
        name, place = key.lower().replace("-", "_"), table.place_of(key)
        if name not in fields:
            raise JobyardError(f"unknown setting '{key}'", suggest(name, fields), place)
        try:
            values[name] = _convert(value, fields[name].type)
        except JobyardError as error:
            raise JobyardError(f"{key}: {error.problem}", error.remedy, place) from None
        except msgspec.ValidationError as error:
            raise JobyardError(f"{key} cannot be {value!r}", f"{error}.", place) from None
    for name, field in fields.items():
        if field.required and name not in values:
            raise JobyardError(f"the setting '{name}' is missing", "Add it.", table.place)
    return kind(**values)


def _convert(value: object, kind: Any) -> Any:
    try:
        return msgspec.convert(value, kind, strict=False, dec_hook=_read_unit)
    except msgspec.ValidationError as error:
        if not isinstance(value, str) or "Expected `array" not in str(error):
            raise
    return _convert([value], kind)  # one item needs no brackets


def _read_unit(kind: type, value: object) -> object:
    return Size(parse_size(value)) if kind is Size else Duration(parse_duration(value))
