"""Sample sheets, settings, configuration and traces."""

import csv
import json
import math
from pathlib import Path

import msgspec
from hypothesis import example, given
from hypothesis import strategies as st
from support.fuzzing import answered_or_refused, damaged_json, fuzz, reshaped, spoiled

from jobyard import JobyardError, read_samples
from jobyard.config.pools import read_pools
from jobyard.config.settings import read_settings
from jobyard.formats import wfformat
from jobyard.formats.config import read_config
from jobyard.model.tables import read_table
from jobyard.notify.settings import NotifySettings
from jobyard.sites.settings import SiteSettings

SHEETS = [
    'Title\nsample,lane,note\n007,1,"a, ""b"""\n# c\nx,2,\n',
    'sep=;\nid;n\n="01";2\n',
    "a\tb\n1\t2",
]
SETTINGS = {
    "policy": {
        "retries": 2,
        "backoff": "5s",
        "success_codes": [0, 3],
        "on_exit": {"75": "retry", "out_of_time": "hold"},
        "periodic": {"hold": {"idle": "4h", "starts": 3}},
        "checkpoint": {"signal": "USR1", "exit_code": 85},
        "not_before": "2031-05-17 22:00",
    },
    "hooks": {"start": "true"},
    "notify": {"user_log": "log"},
    "pools": {
        "fast": {
            "path": "pool",
            "capacity": "2T",
            "ahead": 3,
            "user_limits": {"a": "1T"},
            "commands": {"state": "true"},
        }
    },
    "sites": {
        "big": {
            "backend": "slurm",
            "job_name": "{job}",
            "pilots": 4,
            "poll": "5s",
            "extra": ["--x"],
            "rules": {"fit": {"partition": "gpu"}},
        }
    },
}
CONFIGS = {
    "c.yaml": "a: &x [1, 1e-5, NO, 2031-05-17]\nb: {c: *x, <<: {d: !!float 1}}\ne: !!bool yes\n",
    "c.json": '{"a": [1, 2.5], "b": {"c": null}}',
    "c.toml": 'a = [1, 2.5]\n[b]\nc = "x"\nd = 2031-05-17\n',
}
TRACE = {
    "schemaVersion": "1.5",
    "workflow": {
        "specification": {
            "tasks": [
                {"name": "a", "id": "a", "parents": [], "children": ["b"], "outputFiles": ["f"]},
                {"name": "b", "id": "b", "parents": ["a"], "children": [], "inputFiles": ["f"]},
            ],
            "files": [{"id": "f", "sizeInBytes": 5.0}],
        },
        "execution": {
            "tasks": [
                {"id": "a", "runtimeInSeconds": 1.5, "coreCount": 2, "command": {"program": "p"}},
                {"id": "b", "runtimeInSeconds": 2},
            ]
        },
    },
}
CELL = st.text(" ,;\t\n\"'#|0aé", max_size=6).map(str.strip)


def toml(value, depth=0):
    if isinstance(value, dict):
        pairs = [f"{json.dumps(key)} = {toml(item, 1)}" for key, item in value.items()]
        return "{" + ", ".join(pairs) + "}" if depth else "\n".join(pairs)
    if isinstance(value, list):
        return "[" + ", ".join(toml(item, 1) for item in value) + "]"
    return "nan" if value is None else json.dumps(value)


@fuzz(100)
@given(
    st.lists(st.tuples(CELL, CELL), max_size=4),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
def test_a_sheet_reads_back_as_the_csv_module_wrote_it(cells, delimiter, quoting, encoding):
    rows = {f"0{n}": {"sample": f"0{n}", "né": a, "b c": b} for n, (a, b) in enumerate(cells)}
    with open("sheet.csv", "w", encoding=encoding, newline="") as file:
        writer = csv.DictWriter(file, ["sample", "né", "b c"], delimiter=delimiter, quoting=quoting)
        writer.writeheader()
        writer.writerows(rows.values())
    stated = None if "utf" in encoding else encoding
    try:
        samples = read_samples("sheet.csv", encoding=stated)
    except JobyardError as error:  # a cell of several lines can look just like several rows
        assert "ditto" in error.problem and any("\n" in a + b for a, b in cells)
        return
    assert samples == rows
    assert [row["NE\u0301"] for row in samples.values()] == [a for a, _ in cells]


@fuzz(300)
@given(spoiled(SHEETS, ["sep=", 'sep="\n', "sep= \n"]).map(str.encode) | st.binary(max_size=20))
def test_any_file_is_a_sheet_or_is_refused(data):
    Path("sheet.csv").write_bytes(data)
    with answered_or_refused():
        assert all(name in row.values() for name, row in read_samples("sheet.csv").items())


def read_all_settings(text):
    Path("jobyard.toml").write_text(text)
    settings = read_settings()
    read_table(settings.notify, NotifySettings)
    return read_pools(), [SiteSettings(*site) for site in settings.sites.items()]


def test_the_samples_are_sound():
    pools, [site] = read_all_settings(toml(SETTINGS))
    assert (pools["fast"].capacity, site.most_pilots) == (2 << 40, 4)
    for name, text in CONFIGS.items():
        Path(name).write_text(text)
        assert read_config([name], [])["a"][0] == 1


@fuzz(400)
@given(reshaped(SETTINGS).map(toml) | spoiled([toml(SETTINGS)]))
def test_any_settings_are_read_or_refused(text):
    with answered_or_refused():
        read_all_settings(text)


@fuzz(300)
@given(st.one_of(st.tuples(st.just(name), spoiled([text])) for name, text in CONFIGS.items()))
@example(("c.yaml", "a: !!bool maybe"))
@example(("c.yaml", "a: !!float"))
def test_any_configuration_is_read_or_refused(file):
    Path(file[0]).write_text(file[1])
    with answered_or_refused():
        read_config([file[0]], [])
    with answered_or_refused(placed=False):
        read_config([], [f"a.b={file[1]}", file[1]])


def summary(trace):
    jobs = trace.graph.jobs
    assert all(math.isfinite(size) for size in trace.sizes.values())
    assert all(jobs.index(parent) < jobs.index(job) for job in jobs for parent in job.parents)
    return (
        trace.sizes,
        trace.graph.temporary,
        {
            job.id: (
                {p.id for p in job.parents},
                job.inputs,
                trace.seconds[job],
                trace.resources[job],
            )
            for job in jobs
        },
    )


@fuzz(300)
@given(damaged_json(TRACE))
@example(json.dumps(TRACE))
@example(json.dumps(TRACE).replace("5.0", "9" * 400))
def test_a_trace_is_refused_or_survives_being_written_again(text):
    Path("trace.json").write_text(text)
    trace = None
    with answered_or_refused():
        trace = wfformat.read("trace.json")
    assert trace or text != json.dumps(TRACE)
    if trace:
        Path("again.json").write_bytes(msgspec.json.encode(wfformat.write(trace, "t", 0, 1)))
        assert summary(wfformat.read("again.json")) == summary(trace)
