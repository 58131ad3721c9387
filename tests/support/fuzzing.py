"""Spoil good input at random, and hold a parser to a clear error within bounds."""

import contextlib
import copy
import json
import os
import resource
import signal
import sys

import psutil
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from jobyard import JobyardError

EFFORT = int(os.environ.get("JOBYARD_TEST_FUZZ", "1"))
_CPU_SECONDS = 20  # far more than any takes, so that only a runaway meets it
_MEMORY = 1 << 30
AWKWARD = (
    *" \t\n\r\\\"'#$%&()*+,-.:;=?@[]{}|~0é²٣İß\0\x0c\x1c\x85\xa0\u2028\ufeff",
    *("", "-1", "1e999", "nan", "9" * 18, "9" * 20, "9" * 5000, "a" * 300, "\\\n"),
    *("(" * 2000, "[" * 2000, "{" * 2000, "${" * 2000, " " * 2000),
)
ODD_VALUES = (
    *(
        None,
        True,
        0,
        -1,
        1.5,
        1e308,
        -1e308,
        2**63,
        10**400,
        "",
        " ",
        "x",
        "é",
        "\0",
        "²",
        "9" * 5000,
    ),
    *("{", "{0}", "{job:d}", "%", "..", [], [[]], [1], [""], [{}], {}, {"x": 1}, {"": {}}),
)


def fuzz(examples):
    return settings(
        max_examples=examples * EFFORT,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


@st.composite
def spoiled(draw, samples, words=()):
    """A sample in which a few stretches are replaced, by awkward text or by parts of samples."""
    random = draw(st.randoms(use_true_random=True))
    text = random.choice(samples)
    for _ in range(random.choice((1, 1, 2, 4))):
        other = random.choice(samples)
        parts = other.split() or [""], other.splitlines(True) or [""]
        new = random.choice(random.choice((AWKWARD, words or AWKWARD, *parts)))
        start = random.randint(0, len(text))
        if random.random() < 0.5:  # where a value begins
            start = max(text.rfind(mark, 0, start) for mark in " =\n(") + 1
        line_end = (text + "\n").index("\n", start)
        text = text[:start] + new + text[random.choice((start, start, start + 1, line_end)) :]
    return text


@st.composite
def reshaped(draw, document):
    """A document in which a few values are gone, are odd, or are copies of others."""
    random, result = draw(st.randoms(use_true_random=True)), copy.deepcopy(document)
    for _ in range(random.choice((1, 1, 2, 3))):
        if not (slots := list(_slots(result))):
            break
        (holder, key), (other, other_key) = random.choice(slots), random.choice(slots)
        if (chance := random.random()) < 0.15:
            del holder[key]
        else:
            new = other[other_key] if chance < 0.4 else random.choice(ODD_VALUES)
            holder[key] = copy.deepcopy(new)
    return result


def _slots(value):
    keys = value if isinstance(value, dict) else range(len(value)) if type(value) is list else ()
    for key in keys:
        yield value, key
        yield from _slots(value[key])


def damaged_json(document):
    return reshaped(document).map(json.dumps) | spoiled([json.dumps(document)])


@contextlib.contextmanager
def bounded():
    def stop(*_):
        raise AssertionError(f"it took over {_CPU_SECONDS} seconds of CPU")

    handler, limits = signal.signal(signal.SIGPROF, stop), resource.getrlimit(resource.RLIMIT_AS)
    signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
    if sys.platform == "linux" and limits[1] == resource.RLIM_INFINITY:
        most = psutil.Process().memory_info().vms + _MEMORY
        resource.setrlimit(resource.RLIMIT_AS, (most, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)


@contextlib.contextmanager
def answered_or_refused(*, placed=True):
    """A refusal gives the problem, the remedy and, for a file, the place."""
    with bounded():
        try:
            yield
        except JobyardError as error:
            assert error.problem and error.remedy and (error.place or not placed), repr(error)
