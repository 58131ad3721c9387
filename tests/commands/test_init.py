"""`jobyard init`."""

import re
import tomllib

import pytest

from jobyard.config.settings import read_settings
from jobyard.sites.settings import SiteSettings


def test_the_starter_runs_and_nothing_is_overwritten(project):
    (project / "jobyard.toml").symlink_to("elsewhere")
    assert "jobyard run" in project.jobyard("init").stdout
    assert not (project / "elsewhere").exists()
    project.run("--set", "greeting=Good day")
    assert project.lines("greetings.txt") == ["Good day ada", "Good day grace", "Good day edsger"]
    project.write("workflow.py", "mine")
    assert "Kept workflow.py" in project.jobyard("init").stdout
    assert project.read("workflow.py") == "mine"


@pytest.mark.parametrize(
    ("commands", "sites"),
    [
        ("", []),
        ("sbatch pbsnodes condor_submit oarsub", ["slurm", "htcondor", "oar"]),
        ("qconf pbsnodes bjobs", ["gridengine", "pbs", "lsf"]),
    ],
)
def test_the_site_file_suits_the_scheduler(project, monkeypatch, commands, sites):
    for command in commands.split():
        project.write(f"bin/{command}")
        (project / f"bin/{command}").chmod(0o755)
    project.env["PATH"] = str(project / "bin")
    advice, text = project.jobyard("init").stdout, project.read("jobyard.toml")
    assert list(tomllib.loads(text).get("sites", {})) == sites
    assert re.findall(r"jobyard doctor --on (\w+)", advice) == sites[:1]

    project.write("jobyard.toml", re.sub(r"^# (?=\[|\w+ = )", "", text, flags=re.MULTILINE))
    monkeypatch.chdir(project.path)
    monkeypatch.setenv("XDG_CONFIG_HOME", project.env["XDG_CONFIG_HOME"])
    settings = read_settings()  # every example is valid
    assert settings.policy and len(settings.sites) == max(1, len(sites))
    for name, table in settings.sites.items():
        SiteSettings(name, table)
