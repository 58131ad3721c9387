from datetime import timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jobyard import JobyardError
from jobyard.model.units import format_duration, format_size, parse_duration, parse_size

seeded = settings(derandomize=True, deadline=None, database=None)


@pytest.mark.parametrize(
    "text, size",
    [("500M", 500 << 20), (" 1.5 GiB", 3 << 29), ("2gb", 2 * 10**9), ("4Gi", 4 << 30), (12, 12)],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    "text", ["1h30m", "90 minutes", "1.5H", "1:30:00", "0-01:30:00", 5400, timedelta(hours=1.5)]
)
def test_durations(text):
    assert parse_duration(text) == 5400


@pytest.mark.parametrize("parse", [parse_size, parse_duration])
@pytest.mark.parametrize("value", ["", "-1", "1,5m", "1:30", "m", True, None, float("nan"), 1e30])
def test_what_is_unclear_is_refused(parse, value):
    with pytest.raises(JobyardError, match="Write it like"):
        parse(value)


@seeded
@given(st.integers(0, 1 << 60))
def test_a_printed_size_reads_back(size):
    assert parse_size(format_size(size)) == pytest.approx(size, rel=0.05)


@seeded
@given(st.floats(0, 1e9))
def test_a_printed_duration_reads_back(seconds):
    assert parse_duration(format_duration(seconds)) == pytest.approx(seconds, rel=0.05, abs=0.01)


@seeded
@given(st.sampled_from([parse_size, parse_duration]), st.text("0123456789.:- kmgibhsd²٣"))
def test_any_text_is_an_amount_or_is_refused_by_name(parse, text):
    try:
        assert parse(text) >= 0
    except JobyardError as error:
        assert repr(text) in error.problem
