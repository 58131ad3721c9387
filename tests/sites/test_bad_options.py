"""A mistake in a site is named before anything is submitted."""

import pytest
from support.site_runs import calls, on


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (on("slrum"), "Did you mean 'slurm'?"),
        (on("fake", max_qeued=3), "Did you mean 'max_queued'?"),
        (on("slurm", partiton="x"), "Did you mean 'partition'?"),
        (on("fake", max_queued=0), "max_queued cannot be 0"),
        (on("fake", max_queued="many"), "max_queued"),
        (on("fake", poll="soon"), "poll"),
        (on("fake", job_name="{jbo}"), "job_name has a bad placeholder"),
        (on("slurm", backend="local"), "cannot have the local back end"),
        (on("fake", submit="fake-submit {scirpt}"), "script"),
        (on("fake", rules="none"), "a table for each rule"),
        (on("ssh"), "hosts"),
        (["-o", "poll=1"], "Add --on SITE"),
        (["--submit-all"], "needs a scheduler"),
        ([*on("fake", after_flag=""), "--submit-all"], "needs dependencies between jobs"),
    ],
)
def test_on_the_command_line(project, queue, arguments, words):
    project.workflow("wf.job('only', shell='touch ran')")
    assert words in project.run(*arguments, expect=2).stderr
    assert not calls(project, "fake-submit") and not (project / "ran").exists()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("premable = []", "Did you mean 'preamble'?"),
        ("[sites.fake.rules.only]\nmax_queued = 1", "cannot differ by rule"),
        ("[sites.fake.rules.only]\nstatus = 'true'", "a rule cannot change `status`"),
        ("[sites.fake.rules.only]\nexrta = []", "Did you mean 'extra'?"),
    ],
)
def test_in_the_file(project, site, text, words):
    project.workflow("wf.job('only', shell='true')")
    project.write("jobyard.toml", f"{project.read('jobyard.toml')}{text}\n")
    assert words in project.run(*site, expect=2).stderr


@pytest.mark.parametrize(
    ("keywords", "words"),
    [("site='faek'", "Did you mean 'fake'?"), ("nodes=2", "cannot run a job on several nodes")],
)
def test_in_the_workflow(project, site, keywords, words):
    project.workflow(f"wf.job('only', shell='true', {keywords})")
    error = project.run(*site, expect=2).stderr
    assert words in error and "workflow.py:2" in error


def test_options_for_a_mistyped_rule_are_refused_but_not_those_for_another(project, site):
    project.workflow("wf.job('only', shell='true')")
    project.write("jobyard.toml", f"{project.read('jobyard.toml')}[sites.fake.rules.onyl]\n")
    assert "Did you mean 'only'?" in project.run(*site, expect=2).stderr
    project.write("jobyard.toml", f"{project.read('jobyard.toml')}[sites.fake.rules.only]\n")
    assert "'onyl' that this workflow lacks" in project.run("-n", *site).stderr


def test_gpus_that_nothing_would_ask_for_are_refused(project, site):
    project.workflow("wf.job('only', shell='true', gpus=1)")
    assert "no way to ask for GPUs" in project.run(*site, expect=2).stderr
    assert "Would run 1" in project.run("-n", *site, "-o", "gpus_flag=").stdout
