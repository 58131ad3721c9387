"""What `jobyard run` prints: in a dry run, on a pipe, on a terminal and at the end."""

import os
import pty
import re
import select
import subprocess

from support.project import JOBYARD, until


def test_a_dry_run_gives_reasons_and_commands_and_changes_nothing(pipeline):
    before = sorted(pipeline.path.iterdir())
    text = pipeline.run("-n").stdout
    assert "total: it has never run\n    cat a.n b.n > total\n" in text
    assert text.endswith("Would run 3 jobs.\n")
    assert sorted(pipeline.path.iterdir()) == before
    pipeline.run()
    pipeline.write("a.txt", "new")
    assert pipeline.run("-n", "-q").stdout == "Would run 1 job; 1 more may follow, 1 up to date.\n"


def test_plain_lines(pipeline):
    text = pipeline.run("-v").stdout
    assert re.findall(r"\[(\d)/3\] done", text) == ["1", "2", "3"]
    assert text.splitlines()[-1].startswith("Ran 3 jobs in ")
    assert "\x1b" not in text and "counting" not in text
    assert pipeline.run().text == "Nothing to do: 3 jobs up to date.\n"
    assert pipeline.run("-q", "--force", "total").text == ""


def test_off_a_terminal_a_run_prints_its_progress_now_and_then_and_failures_in_full(project):
    project.workflow("""
        for n in range(20):
            wf.job(f"quick{n}", shell="true")
        wf.job("bad", shell="echo no such genome; exit 3")
        wf.job("slow", shell="until [ -e go ]; do sleep 0.05; done")
    """)
    run = project.start("-k", "-j", 2)
    until(lambda: re.search(r"^\[20/22\] 1 running, 1 failed; \d+s so far", run.text, re.M))
    assert "command: echo no such genome; exit 3" in run.text and "| no such genome" in run.text
    project.write("go")
    assert "quick" not in run.finish(1)


def test_a_target_that_is_a_source(pipeline):
    assert pipeline.run("a.txt").text == "Nothing to do: no target needs a job.\n"


def test_the_summary_shows_a_failure_with_its_command_and_last_output(pipeline):
    pipeline.write("b.bad")
    text = pipeline.run("-k", "-q", expect=1).stderr
    for part in (
        "FAILED count[x=b]: ",
        "command: echo counting b",
        "  | counting b\n  | it broke\n",
        "jobyard logs 'count[x=b]'",
        "1 failed, 1 done, 1 waiting",
    ):
        assert part in text
    aside = re.search(r"partial outputs are in (\S+)\.", text)[1]
    assert pipeline.read(f"{aside}/b.n") == "1\n"


def test_a_job_cannot_steer_the_terminal_through_the_summary(project):
    text = project.run("-", stdin=r"printf '\033[2Jred\a'; false", expect=1).stderr
    assert "| red\\x07" in text and "\x1b" not in text


def test_the_summary_explains_a_broken_pipe_and_omits_binary_output(project):
    text = project.run("-", stdin="cat /dev/zero | head -c 9", expect=1).stderr
    assert "set +o pipefail" in text and "is not text" in text and "\\x00" not in text


def test_a_run_says_at_its_start_what_it_will_not_start(project):
    project.workflow("""
        wf.job("later", shell="true", not_before="2099-01-01")
        wf.job("missed", shell="true", not_before=0, start_window=1)
    """)
    run = project.start()
    until(lambda: "waiting later: it may not start before 2099-01-01" in run.text)
    assert run.text.startswith("1 to run, 1 held.\n") and "held missed: " in run.text


def test_the_live_display(pipeline):
    pipeline.write("b.wait")
    ours, theirs = pty.openpty()
    process = subprocess.Popen(
        [*JOBYARD, "run", "-j", "2"],
        cwd=pipeline.path,
        env=pipeline.env | {"TERM": "xterm", "COLUMNS": "80"},
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
    )
    screen = bytearray()

    def shows(pattern):
        while select.select([ours], [], [], 0)[0]:
            screen.extend(os.read(ours, 1 << 16))
        return re.search(
            pattern, re.sub(r"\x1b\[[0-?]*[a-zA-Z]", "", screen.decode(errors="replace"))
        )

    try:
        until(lambda: shows(r"count .* 1/2 +1 running"))
        until(lambda: shows(r"\ds +count\[x=b\]\s+1 of 3 done in \d+s"))
        (pipeline / "b.wait").unlink()
        until(lambda: shows("Ran 3 jobs"))
        assert process.wait() == 0
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)
    assert screen.rfind(b"\x1b[?25h") > screen.rfind(b"\x1b[?25l")  # the cursor is back
