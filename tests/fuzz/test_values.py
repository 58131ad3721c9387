"""What fits on a line: sizes, durations, dates, patterns and commands."""

import shlex
from datetime import datetime, timedelta
from decimal import Decimal

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from support.fuzzing import answered_or_refused, fuzz, spoiled

from jobyard import Workflow
from jobyard.config.policy import read_moment
from jobyard.exercise.folders import read_date
from jobyard.formats import command_list
from jobyard.formats.builder import blueprint_of
from jobyard.formats.node_names import read_node_names
from jobyard.model.buffer import parse_amount
from jobyard.model.job import Setting
from jobyard.model.pattern import Pattern, escape_braces
from jobyard.model.resources import Resources
from jobyard.model.units import format_size_at_least, parse_duration, parse_size

UNITS = {"": 1, "B": 1, "k": 2**10, "MiB": 2**20, "Gi": 2**30, "T": 2**40, "kB": 10**3, "GB": 10**9}
TEXT = st.text(" \t'\"\\$`!#&;|<>(){}[]*?~=%.,-a1é", max_size=8)
COMMANDS = [
    "sort {params.flags} <{input} >{output[0]} # {cores}",
    "echo \"$(cat '{input.a}') ${X:-{wildcards.n}}\" `ls {params.table.key:raw}` $(({cores}+1))",
    "cat <<EOF >{output}\n{params.flags[0]} {{input}}\nEOF\nawk '{print $1}' $'{memory_mb}'",
    "case {attempt} in a) cat <<-'X' <(ls {scratch});;\n\tX\nesac",
]


@fuzz(100)
@given(st.decimals(0, 9999, places=3), st.sampled_from(list(UNITS)), st.sampled_from(["", " "]))
def test_a_size_is_its_number_times_its_unit(number, unit, gap):
    size = parse_size(f"{number}{gap}{unit}")
    assert abs(size - number * UNITS[unit]) <= Decimal("0.5") + size * Decimal("1e-15")
    assert size <= parse_size(format_size_at_least(size)) <= size * 1.01


@fuzz(100)
@given(st.integers(0, 999), st.integers(0, 99), st.integers(0, 59), st.integers(0, 59))
def test_each_spelling_of_a_duration_agrees_with_timedelta(d, h, m, s):
    seconds = timedelta(days=d, hours=h, minutes=m, seconds=s).total_seconds()
    for text in f"{d}d{h}h{m}m{s}s", f"{d} Days {h} hrs {m} min {s} S", f"{d}-{h}:{m:02}:{s:02}":
        assert parse_duration(text) == seconds


@fuzz(100)
@given(st.datetimes(datetime(1000, 1, 1)), st.datetimes(datetime(1000, 1, 1)), st.integers(1, 5))
def test_a_sweep_sorts_below_a_date_just_if_it_began_earlier(sweep, date, parts):
    form = "".join(["%Y", "-%m", "-%d", "_%H", "-%M"][:parts])
    start = datetime.strptime(text := date.strftime(form), form)
    assert read_date(f"{start:%Y-%m-%d %H:%M}") == read_date(text)
    for moment in sweep, date, start - timedelta(minutes=start.year > 1000):
        assert (f"{moment:%Y-%m-%d_%H-%M}" < read_date(text)) == (moment < start)


@fuzz(300)
@given(
    spoiled(["1.5GiB", "5G/node", "1h 30m", "2-01:30:00", "2031-05-17_22-00", "0001-01-01 00:00"])
)
def test_any_text_is_an_amount_or_a_date_or_is_refused(text):
    for parse in parse_size, parse_duration, parse_amount, read_date, read_moment:
        with answered_or_refused(placed=False):
            parse(text)


@fuzz(100)
@given(
    st.lists(st.tuples(st.sampled_from("abc"), TEXT), max_size=4), TEXT, st.lists(TEXT, min_size=3)
)
def test_a_pattern_matches_what_it_makes(parts, start, values):
    text = escape_braces(start) + "".join(f"{{{n}}}{escape_braces(after)}" for n, after in parts)
    named = {name: value + "x" for name, value in zip("abc", values, strict=False)}
    pattern, path = Pattern(text), text.format(**named)
    assert pattern.format_string("abc").format(*named.values()) == path
    assert text.format(**pattern.regex({}).fullmatch(path).groupdict()) == path


@fuzz(300)
@given(
    spoiled(["out/{a}/{b,\\d{2,3}}.{{x}}", "{a,[a-z]+|(?i:x)}-{a}"], ["{99999999999}", "(?P<a>"])
)
@example("{a,x{99999999999}}")
@example("{a," + "(" * 2000 + "}")
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_any_text_is_a_pattern_or_is_refused(text):
    with answered_or_refused(placed=False):
        pattern = Pattern(text)
        assert set(pattern.names) <= set(pattern.regex({}).groupindex)


@fuzz(100)
@given(spoiled(["n[01-03,7],gpu1 r[1-2]n[9-10]"]))
def test_any_text_is_a_list_of_nodes_or_is_refused(text):
    with answered_or_refused(placed=False):
        names = read_node_names(text)
        assert not set("".join(names)) & set("[], ") and read_node_names(",".join(names)) == names


def command_of(shell, flags):
    params = {"flags": flags, "table": {"key": 1}}
    (wf := Workflow()).rule("r", input={"a": "in"}, output="{n}", params=params, shell=shell)
    rule = blueprint_of(wf).rules[0]
    rule.recipe(job := rule.job(("x",)))
    return rule.command(job, Setting(Resources()))


@fuzz(100)
@given(TEXT, st.sampled_from(["", "'", '"']))
def test_a_value_stays_one_word(value, quote):
    word = shlex.split(command_of(f"echo {quote}{{params.flags}}{quote}", value))[1:]
    if quote == '"' and ("$" in value or "`" in value):  # shlex keeps their backslashes
        value, word = value.replace("\\", ""), [one.replace("\\", "") for one in word]
    assert word == [value]


@fuzz(400)
@given(spoiled(COMMANDS, ["$(", "<<", "$((", "{input", "{params.", "{buffer.}", '"$(' * 2000]))
def test_any_text_is_a_command_or_is_refused(text):
    with answered_or_refused(placed=False):
        assert "\0" not in command_of(text, ["a b"])


@fuzz(200)
@given(spoiled(["echo a\n\n# b\n  echo a\ncd x && ls \\\\\nfor a in b; do c; done\n"]))
def test_each_line_of_a_list_is_one_job_with_a_name_of_its_own(text):
    with answered_or_refused():
        jobs = command_list.parse(text, "list.txt").jobs
        lines = [line.strip() for line in text.split("\n") if line.strip()[:1] not in "#"]
        assert [job.rule.command(job, None) for job in jobs] == lines
        assert len({job.id for job in jobs}) == len(lines)
