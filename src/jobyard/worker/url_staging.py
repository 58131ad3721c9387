"""The steps of an attempt that reads or writes URLs: copy in, run, and copy out.

Its command works in `Order.urls`, a folder that is the same for every attempt of the job. Results
that could not be copied wait there, so that the next attempt repeats only the copy.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import msgspec
from msgspec import Struct, structs

from jobyard.model.files import FileState, is_url, local_path_for, mirrored
from jobyard.model.fingerprint import Fingerprint
from jobyard.model.layout import ASIDE
from jobyard.model.order import Executable, Order, Transfers
from jobyard.model.outcome import Cause, Outcome
from jobyard.model.resources import Resources
from jobyard.system import atomic
from jobyard.system.files import remove, remove_quietly
from jobyard.transfer import urls
from jobyard.worker import outputs
from jobyard.worker.staging_steps import StagingSteps, failure_of

_IN, _OUT, _LAST_CHANCE = "in", "out", "out, from a folder that will be lost"


class _Ran(Struct):
    fingerprint: Fingerprint | None
    outputs: tuple[str, ...]
    outcome: Outcome


class _Answer(Struct):
    delivered: tuple[FileState, ...] = ()
    error: str = ""


def staging_steps(
    order: Order, deliver: Callable[[tuple[FileState, ...]], None], sandbox: bool
) -> StagingSteps:
    """Yield the processes of an attempt. `deliver` is given the states of the URLs it wrote."""
    if not (ran := _undelivered(order)):
        remove(order.transfers.urls)
        os.makedirs(order.transfers.urls)
        staged = yield _step(order, _IN)
        if staged.cause is not Cause.SUCCESS:
            failure = failure_of(staged, Cause.STAGE_IN, _answer(order).error)
            remove_quietly(order.transfers.urls)
            return failure, None
        ran = yield order
        excused = order.on_exit.contested or ran.exit_code in order.on_exit.success_codes
        finished = ran.cause is Cause.SUCCESS or (ran.cause is Cause.EXIT_CODE and excused)
        faults = _faults(order) if finished else ""
        if faults and ran.cause is Cause.SUCCESS:
            ran.cause, ran.detail = Cause.MISSING_OUTPUT, faults
        if faults or not finished or not _outgoing(order):
            _move({path: url for url, path in _outgoing(order).items()}, f"{ASIDE}/{order.token}")
            remove_quietly(order.transfers.urls)
            return ran, None
        _write(order, "ran", _Ran(order.fingerprint, order.outputs, ran))
    copied = yield _step(order, _LAST_CHANCE if sandbox else _OUT)
    if copied.cause is not Cause.SUCCESS:
        failure = failure_of(copied, Cause.STAGE_OUT, _answer(order).error)
        _move({path: path for path in order.files}, f"{order.transfers.urls}/@own")
        return structs.replace(ran, cause=failure.cause, detail=failure.detail), None
    deliver(_answer(order).delivered)
    remove_quietly(order.transfers.urls)
    return ran, None


def run_step(order: Order) -> int:
    """Make an attempt's copies in or out, in a process of its own. Returns the exit code."""
    answer = _Answer()
    try:
        if order.executable.step == _IN:
            urls.retry_outages(partial(_stage_in, order), urls.FIRST_ANSWER)
        else:
            upload = partial(urls.upload_outputs, _outgoing(order))
            answer.delivered = urls.retry_outages(
                upload, saves_work=order.executable.step == _LAST_CHANCE
            )
    except OSError as error:
        urls.say(message := str(error))
        answer.error = message
    _write(order, "answer", answer)
    return int(bool(answer.error))


def _stage_in(order: Order) -> None:
    for url, path in _outgoing(order).items():
        os.makedirs(os.path.dirname(path), exist_ok=True)
        urls.make_room(url, order.replaces)
    inputs = filter(is_url, order.fingerprint.inputs if order.fingerprint else ())
    urls.download_inputs({url: local_path_for(url, order.transfers.urls) for url in inputs})


def _outgoing(order: Order) -> dict[str, str]:
    """The outputs that are URLs, and the path at which the command writes each."""
    return {url: local_path_for(url, order.transfers.urls) for url in order.outputs if is_url(url)}


def _faults(order: Order) -> str:
    local = tuple(local_path_for(path, order.transfers.urls) for path in order.outputs)
    faults = "; ".join(outputs.faults(structs.replace(order, outputs=local))[:3])
    for url, path in _outgoing(order).items():
        faults = faults.replace(path, url)
    return faults


def _step(order: Order, step: str) -> Order:
    remove(f"{order.transfers.urls}/@answer")
    paths = *order.outputs, *order.inputs
    preload = "s3fs" * any(path.startswith("s3://") for path in paths)
    executable = Executable(step=step, preload=preload)
    return Order(
        *(order.token, order.job, order.rule, order.number, executable, Resources(cores=0)),
        fingerprint=order.fingerprint,
        outputs=order.outputs,
        replaces=order.replaces,
        transfers=Transfers(urls=order.transfers.urls),
    )


def _undelivered(order: Order) -> Outcome | None:
    """Resume an attempt that did this very work and left all its results. Returns its outcome."""
    with contextlib.suppress(OSError, msgspec.DecodeError):
        ran = msgspec.json.decode(Path(order.transfers.urls, "@ran").read_bytes(), type=_Ran)
        own = {f"{order.transfers.urls}/@own/{mirrored(path)}": path for path in order.files}
        old, new = ran.fingerprint, order.fingerprint
        is_same = old and new and not new.change_since(old) and ran.outputs == order.outputs
        is_whole = all(map(os.path.exists, (*own, *_outgoing(order).values())))
        if is_same and is_whole and not order.peers.parents and not order.peers.mates:
            for parked, path in own.items():
                atomic.rename(parked, path)
            return ran.outcome
    return None


def _move(names: dict[str, str], folder: str) -> None:
    for path, name in names.items():
        with contextlib.suppress(OSError):
            if os.path.lexists(path):
                os.makedirs(os.path.dirname(to := f"{folder}/{mirrored(name)}"), exist_ok=True)
                atomic.rename(path, to)


def _answer(order: Order) -> _Answer:
    with contextlib.suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(Path(order.transfers.urls, "@answer").read_bytes(), type=_Answer)
    return _Answer()


def _write(order: Order, name: str, value: Struct) -> None:
    with contextlib.suppress(OSError):  # a full disk must not keep results from being copied
        Path(order.transfers.urls, f"@{name}").write_bytes(msgspec.json.encode(value))
