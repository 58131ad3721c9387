"""The benchmark works and notices wrong outputs. Nothing here judges a time."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parents[2]
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark needs Linux")


def test_every_row_is_reported():
    if absent := [tool for tool in ("ninja", "make", "time") if not shutil.which(tool)]:
        pytest.skip(f"not installed: {', '.join(absent)}")
    sizes = ["--flat=8", "--small=7", "--large=13", "--huge=31", "--traced=13"]
    command = [sys.executable, "-m", "bench", "--rounds=1", *sizes]
    report = subprocess.check_output(command, cwd=CHECKOUT, text=True)
    rows = [line for line in report.splitlines() if line.startswith("|")][2:]
    assert len(rows) == 18
    assert all("meets the" in row or "MISSES THE BAR" in row for row in rows)


@pytest.mark.soak
def test_the_snakefile_rows_are_reported():
    rows = "--rows", "snakefile", "snakefile-run", "--shell-jobs=3", "--run-jobs=1"
    command = [sys.executable, "-m", "bench", "--rounds=1", *rows]
    assert subprocess.check_output(command, cwd=CHECKOUT, text=True).count("against Snakemake") == 2


def test_wrong_outputs_are_refused(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(CHECKOUT)
    from bench.harness import BenchError
    from bench.workloads import BUILT_IN, Workload

    work = Workload(2, command=BUILT_IN)
    (tmp_path / "out").mkdir()
    (tmp_path / "log").write_text("echo out/0 > out/0\n")
    with pytest.raises(BenchError, match="left out 1"):
        work.check_listed(tmp_path)
    (tmp_path / "out/0").write_text("out/0\n")
    with pytest.raises(BenchError, match="1 outputs, not 2"):
        work.check_made(tmp_path)
    (tmp_path / "out/1").touch()
    with pytest.raises(BenchError, match="out/1 is wrong"):
        work.check_made(tmp_path)


def test_the_row_for_sizes_counts_every_attempt(monkeypatch):
    monkeypatch.syspath_prepend(CHECKOUT)
    from bench.shapes import SHAPES, generate
    from bench.sizes import replay

    trace = generate(next(iter(SHAPES)), 30, 0)
    job = trace.graph.jobs[0]
    trace.memory, trace.seconds[job] = {job: 3 << 30}, 1
    total = replay(trace, 1 << 30, 1000)
    assert (total["used"], total["reserved"], total["repeats"]) == (3 << 30, 7 << 30, 2)


def test_the_row_for_buffers_is_reported():
    sizes = ["--rows=buffers", "--staged=2", "--compute=0.02"]
    command = [sys.executable, "-m", "bench", "--rounds=1", *sizes]
    assert "copying inside each" in subprocess.check_output(command, cwd=CHECKOUT, text=True)


def test_the_row_for_hashing_is_reported():
    command = [sys.executable, "-m", "bench", "--rounds=1", "--rows=hash", "--hashed=8"]
    assert "against sha256sum" in subprocess.check_output(command, cwd=CHECKOUT, text=True)


@pytest.mark.soak
def test_the_rows_for_calls_are_reported():
    rows = "--rows", "calls", "functions", "queued", "--calls=5", "--functions=3", "--queued=5"
    command = [sys.executable, "-m", "bench", "--rounds=1", *rows]
    assert subprocess.check_output(command, cwd=CHECKOUT, text=True).count("\n|") == 4
