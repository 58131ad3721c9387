"""`jobyard nodes`."""

from pathlib import Path


def standings(project):
    return {one["node"]: one["standing"] for one in project.json("nodes")["nodes"]}


def test_decisions_are_kept_for_each_site_and_a_newer_format_is_refused(project):
    assert "Name it with --on" in project.jobyard("nodes", "exclude", "n1", expect=2).stderr
    assert "Did you mean 'exclude'" in project.jobyard("nodes", "exclud", "n1", expect=2).stderr
    project.jobyard("nodes", "exclude", "n1,../n2", "--on", "ssh", "--reason", "fan noise")
    project.jobyard("nodes", "admit", "n1")
    assert standings(project) == {"n1": "admitted", "../n2": "excluded"}
    assert "fan noise" in project.jobyard("nodes").stdout
    assert project.json("nodes", "--on", "oar") == {"nodes": []}

    (folder,) = Path(project.env["XDG_STATE_HOME"], "jobyard/nodes").iterdir()
    (folder / "torn.json").write_text('{"format": 1, "fa')
    project.jobyard("nodes", "reset", "n1")
    assert standings(project) == {"../n2": "excluded"}
    (folder / "later.json").write_text('{"format": 99, "facts": 7}')
    assert "from a newer Jobyard" in project.jobyard("nodes", expect=2).stderr
