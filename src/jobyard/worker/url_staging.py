"""The course of an attempt that reads or writes URLs: copy in, run, and copy out.

Its command works in `Order.urls`, a folder that is the same for every attempt of the job. Results
that could not be copied wait there, so that the next attempt repeats only the copy.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Final

import msgspec
from msgspec import Struct, structs

from jobyard.model.files import FileState, is_url, kept_notice, mirrored, stand_in_for
from jobyard.model.fingerprint import Fingerprint
from jobyard.model.layout import ASIDE
from jobyard.model.messages import Order
from jobyard.model.outcome import Cause, Outcome
from jobyard.model.resources import Resources
from jobyard.worker import outputs, store_faults
from jobyard.worker.catalogue import Catalogue
from jobyard.worker.observe import walk
from jobyard.worker.places import place_of
from jobyard.worker.store_faults import OPTIONS, PATIENCE, explained, insist, say

if TYPE_CHECKING:
    from jobyard.buffers.on_node import Course

_IN, _OUT, _LAST_CHANCE = "in", "out", "out, from a folder that will be lost"
_EMPTY: Final = ".jobyard-empty"  # an object store has no other way to hold an empty folder


class _Ran(Struct):
    fingerprint: Fingerprint | None
    outputs: tuple[str, ...]
    outcome: Outcome


class _Answer(Struct):
    delivered: tuple[FileState, ...] = ()
    error: str = ""


def course(order: Order, deliver: Callable[[tuple[FileState, ...]], None], sandbox: bool) -> Course:
    if not (ran := _undelivered(order)):
        outputs.remove(order.urls)
        os.makedirs(order.urls)
        staged = yield _step(order, _IN)
        if staged.cause is not Cause.SUCCESS:
            failure = _failure(order, staged, Cause.STAGE_IN)
            outputs.remove_quietly(order.urls)
            return failure, None
        ran = yield order
        excused = order.contested or ran.exit_code in order.success_codes
        finished = ran.cause is Cause.SUCCESS or (ran.cause is Cause.EXIT_CODE and excused)
        faults = _faults(order) if finished else ""
        if faults and ran.cause is Cause.SUCCESS:
            ran.cause, ran.detail = Cause.MISSING_OUTPUT, faults
        if faults or not finished or not _outgoing(order):
            _move(dict(_outgoing(order)), f"{ASIDE}/{order.token}")
            outputs.remove_quietly(order.urls)
            return ran, None
        _write(order, "ran", _Ran(order.fingerprint, order.outputs, ran))
    copied = yield _step(order, _LAST_CHANCE if sandbox else _OUT)
    if copied.cause is not Cause.SUCCESS:
        failure = _failure(order, copied, Cause.STAGE_OUT)
        _move({path: path for path in order.files}, f"{order.urls}/@own")
        return structs.replace(ran, cause=failure.cause, detail=failure.detail), None
    deliver(_answer(order).delivered)
    outputs.remove_quietly(order.urls)
    return ran, None


def run_step(order: Order) -> int:
    """In a process of its own. Returns the exit code."""
    answer = _Answer()
    try:
        if order.step == _IN:
            insist(partial(_stage_in, order), PATIENCE)
        else:
            last_chance = order.step == _LAST_CHANCE
            answer.delivered = insist(partial(_stage_out, order), saves_work=last_chance)
    except OSError as error:
        say(message := str(error))
        answer.error = message
    _write(order, "answer", answer)
    return int(bool(answer.error))


def _stage_in(order: Order) -> None:
    for local, url in _outgoing(order):
        os.makedirs(os.path.dirname(local), exist_ok=True)
        _make_room(order, url)
    inputs = filter(is_url, order.fingerprint.inputs if order.fingerprint else ())
    pairs = [(url, stand_in_for(url, order.urls)) for url in inputs]
    for url, _ in pairs:
        with explained(url):  # a missing package or protocol is no outage
            place_of(url, OPTIONS)
    store_faults.copy(pairs)
    for _, local in pairs:
        outputs.remove_quietly(f"{local}/{_EMPTY}")


def _make_room(order: Order, url: str) -> None:
    """As for a file here: what is ours is deleted, and anything else is renamed."""
    if not (found := (catalogue := Catalogue()).state(url)):
        return
    if any((old.path, old.digest) == (url, found.digest) for old in order.replaces):
        catalogue.remove(url)
        return
    kept = f"{url}.kept-{time.strftime('%Y%m%d-%H%M%S')}"
    with explained(url):
        place_of(url, OPTIONS).rename(place_of(kept, OPTIONS))
    say(kept_notice(url, kept))


def _stage_out(order: Order) -> tuple[FileState, ...]:
    for local, url in (pairs := _outgoing(order)):
        if place_of(url, OPTIONS).is_object:
            if links := place_of(local).listing().links:  # or it would pass for an outage
                raise OSError(f"{url} cannot hold the link {min(links)}, which leads to no file")
            if os.path.isdir(local) and not any(walk(local)):
                Path(local, _EMPTY).touch()
    store_faults.copy(pairs)
    catalogue = Catalogue()
    return tuple(filter(None, (catalogue.state(url) for _, url in pairs)))


def _outgoing(order: Order) -> list[tuple[str, str]]:
    return [(stand_in_for(url, order.urls), url) for url in order.outputs if is_url(url)]


def _faults(order: Order) -> str:
    local = tuple(stand_in_for(path, order.urls) for path in order.outputs)
    faults = "; ".join(outputs.faults(structs.replace(order, outputs=local))[:3])
    for path, url in _outgoing(order):
        faults = faults.replace(path, url)
    return faults


def _step(order: Order, step: str) -> Order:
    outputs.remove(f"{order.urls}/@answer")
    paths = *order.outputs, *order.inputs
    return Order(
        *(order.token, order.job, order.rule, order.number, "", Resources(cores=0)),
        fingerprint=order.fingerprint,
        outputs=order.outputs,
        replaces=order.replaces,
        urls=order.urls,
        step=step,
        preload="s3fs" * any(path.startswith("s3://") for path in paths),
    )


def _undelivered(order: Order) -> Outcome | None:
    """How the command ended, if it has done this very work and all of its results are there."""
    with contextlib.suppress(OSError, msgspec.DecodeError):
        ran = msgspec.json.decode(Path(order.urls, "@ran").read_bytes(), type=_Ran)
        own = {f"{order.urls}/@own/{mirrored(path)}": path for path in order.files}
        is_same = (ran.fingerprint, ran.outputs) == (order.fingerprint, order.outputs)
        is_whole = all(map(os.path.exists, (*own, *dict(_outgoing(order)))))
        if is_same and is_whole and not order.parents and not order.mates:
            for parked, path in own.items():
                os.rename(parked, path)
            return ran.outcome
    return None


def _move(names: dict[str, str], folder: str) -> None:
    for path, name in names.items():
        with contextlib.suppress(OSError):
            if os.path.lexists(path):
                os.makedirs(os.path.dirname(to := f"{folder}/{mirrored(name)}"), exist_ok=True)
                os.rename(path, to)


def _failure(order: Order, step: Outcome, cause: Cause) -> Outcome:
    """A step that the worker stopped keeps the worker's reason."""
    if step.cause not in (Cause.EXIT_CODE, Cause.SIGNAL):
        return step
    return Outcome(cause, detail=_answer(order).error or str(step), wall=step.wall)


def _answer(order: Order) -> _Answer:
    with contextlib.suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(Path(order.urls, "@answer").read_bytes(), type=_Answer)
    return _Answer()


def _write(order: Order, name: str, value: Struct) -> None:
    with contextlib.suppress(OSError):  # a full disk must not keep results from being copied
        Path(order.urls, f"@{name}").write_bytes(msgspec.json.encode(value))
