"""Make calls that wait, or that let other threads run, side by side."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def in_parallel(action: Callable[[T], object], items: Iterable[T], helpers: int) -> None:
    """Share the items between this thread and `helpers` more, which end with the call."""
    work, errors = iter(items), list[BaseException]()

    def drain() -> None:
        try:
            for item in work:
                if errors:
                    break
                action(item)
        except BaseException as error:
            errors.append(error)

    threads = []
    if helpers:
        import threading

        with contextlib.suppress(RuntimeError):  # a limit on processes leaves fewer
            for _ in range(helpers):
                (thread := threading.Thread(target=drain, daemon=True)).start()
                threads.append(thread)
    drain()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
