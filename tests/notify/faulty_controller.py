"""`jobyard` with one fault in the ending of a job: python faulty_controller.py FAULT ARGUMENT..."""

import os
import signal
import sqlite3
import sys

from jobyard.cli import main
from jobyard.control.completion import Completion
from jobyard.model.event import EventKind
from jobyard.notify.notifier import Notifier
from jobyard.store.store import Store


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def holds_an_ending(store):
    return any(attempt and attempt.outcome for attempt in store._staged["attempts"].values())


def after_the_receipt():
    Completion._record = die


def inside_the_commit():
    def write(store, table, changes, real=Store._write):
        real(store, table, changes)
        if table == "outbox" and holds_an_ending(store):
            die()

    Store._write = write


def after_the_commit():
    def commit(store, real=Store.commit, **options):
        ending = holds_an_ending(store)
        real(store, **options)
        if ending:
            die()

    Store.commit = commit


def after_the_send():
    """Every channel has taken the job's ending, and the store has heard of none of that."""
    endings, sent = set(), set()

    def post(notifier, notices, real=Notifier.post):
        endings.update(one.number for one in notices if one.event.kind is EventKind.DONE)
        real(notifier, notices)

    def delivered(notifier, real=Notifier.delivered):
        sent.update(real(notifier))
        if endings and endings <= sent:
            die()
        return []

    Notifier.post, Notifier.delivered = post, delivered


def the_store_fails_once():
    def write(store, table, changes, real=Store._write):
        real(store, table, changes)
        if table == "outbox" and holds_an_ending(store):
            Store._write = real
            error = sqlite3.OperationalError("database or disk is full")
            error.sqlite_errorcode = sqlite3.SQLITE_FULL
            raise error

    Store._write = write


if __name__ == "__main__":
    globals()[sys.argv.pop(1)]()
    sys.exit(main())
