"""The keywords of a rule that ask for buffers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from msgspec import structs

from jobyard.config.lists import flatten
from jobyard.formats.paths import as_text
from jobyard.model.buffer import (
    BufferRequest,
    BufferTransfer,
    Persistent,
    check_buffer_name,
    parse_amount,
)
from jobyard.model.context import ResourceContext
from jobyard.model.errors import JobyardError
from jobyard.model.pattern import Pattern


class BufferSettings:
    """A rule's buffer keywords, which it takes out of `settings`."""

    def __init__(self, settings: dict[str, Any], wildcards: tuple[str, ...]) -> None:
        def take(keyword: str, reader: Callable[[Any], Any], default: Any = ()) -> Any:
            try:
                value = settings.pop(keyword, None)
                return default if value is None else reader(value)
            except JobyardError as error:
                raise JobyardError(f"{keyword}: {error.problem}", error.remedy) from None

        def pattern(path: object) -> str:
            return Pattern(as_text(path)).format_string(wildcards)

        def transfers(value: object) -> tuple[BufferTransfer, ...]:
            if not isinstance(value, Mapping):
                remedy = 'Write it like {"source": "destination"}.'
                raise JobyardError("it must map sources to destinations", remedy)
            return tuple(
                BufferTransfer(_braced(one, pattern), _braced(value[one], pattern)) for one in value
            )

        self._size = settings.pop("scratch") if callable(settings.get("scratch")) else None
        size, per_node = take("scratch", _amount, (0, 0))
        self.request = request = BufferRequest(
            size,
            per_node,
            take("pool", _text, ""),
            take("stage_in", transfers),
            take("stage_out", transfers),
            take("save", lambda value: tuple(map(pattern, flatten(value)))),
            take("buffers", _names),
            take("create_buffers", _persistent),
            take("destroy_buffers", _names),
        )
        if not (size or per_node or self._size or request.names or request.destroys):
            raise JobyardError("it has settings for a buffer, but no buffer", 'Add scratch="20G".')

    def for_job(self, wildcards: tuple[str, ...], context: ResourceContext) -> BufferRequest:
        def filled(transfers: tuple[BufferTransfer, ...]) -> tuple[BufferTransfer, ...]:
            return tuple(
                BufferTransfer(one.source.format(*wildcards), one.destination.format(*wildcards))
                for one in transfers
            )

        request = self.request
        size, per_node = request.size, request.per_node
        if self._size:
            wanted = self._size(context)
            size, per_node = parse_amount(
                max(wanted, 1) if isinstance(wanted, int | float) else wanted
            )
        return structs.replace(
            request,
            size=size,
            per_node=per_node,
            stage_in=filled(request.stage_in),
            stage_out=filled(request.stage_out),
            save=tuple(pattern.format(*wildcards) for pattern in request.save),
        )


def _braced(path: object, pattern: Callable[[object], str]) -> str:
    """Read a path in a buffer, which may start with `{scratch}` or `{buffer.NAME}`."""
    head, brace, rest = as_text(path).partition("}")
    if head == "{scratch":
        return pattern(rest.lstrip("/") or ".")
    if head.startswith("{buffer.") and brace:
        name = check_buffer_name(head.removeprefix("{buffer."))
        return f"$JOBYARD_BUFFER_{name}/{pattern(rest.lstrip('/') or '.')}"
    return pattern(path)


def _amount(value: object) -> tuple[int, int]:
    if isinstance(value, bool | int | float) and value < 1 << 20:
        raise JobyardError(f"{value} has no unit", "Write it like 20G or 5G/node.")
    return parse_amount(value)


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise JobyardError(f"{value!r} is not a name", 'Write it like pool="fast".')
    return value


def _names(value: object) -> tuple[str, ...]:
    return tuple(map(check_buffer_name, flatten(value)))


def _persistent(value: object) -> tuple[Persistent, ...]:
    if not isinstance(value, Mapping):
        raise JobyardError("it must map names to sizes", 'Write it like {"genome": "50G"}.')
    return tuple(Persistent(check_buffer_name(name), sum(_amount(value[name]))) for name in value)
