"""`--set` and `--config`."""

import json

import pytest

SAME = {
    "c.toml": 'name = "é"\nrate = 1e-5\nids = ["007", "NO"]\n[align]\nfast = true\n',
    "c.yaml": "name: é\nrate: 1e-5\nids: [007, NO]\nalign:\n  fast: yes\n",
    "c.json": '{"name": "é", "rate": 1e-5, "ids": ["007", "NO"], "align": {"fast": true}}',
}


def config(project, *arguments, defaults=None):
    project.write(
        "workflow.py",
        f"import json, jobyard; print(json.dumps(jobyard.Workflow({defaults}).config))",
    )
    return json.loads(project.run("-n", *arguments).stderr)


@pytest.mark.parametrize("name", SAME)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_every_format_as_windows_saves_it(project, name, encoding):
    (project / name).write_text(SAME[name], encoding, newline="\r\n")
    assert config(project, "--config", name) == json.loads(SAME["c.json"])


def test_values_are_typed_only_where_nothing_is_lost(project):
    values = {"3": 3, "0.5": 0.5, "True": True, "[1, 2]": [1, 2], '"3"': "3", "": ""}
    values |= {text: text for text in ("007", "1.10", "1e5", "a=b", "null", "NaN")}
    found = config(project, *(f"--set=k{n}={text}" for n, text in enumerate(values)))
    assert list(found.values()) == list(values.values())


def test_a_setting_replaces_the_value_of_a_key_that_is_a_number(project):
    project.write("c.yaml", "dose: {1: 10, 2: 20}")
    project.workflow("print('dose', dict(wf.config['dose']))")
    assert "dose {1: 99, 2: 20}" in project.run("--config", "c.yaml", "--set", "dose.1=99").text


def test_later_layers_override_single_values(project):
    project.write("one.yaml", "t: {b: 1, c: 1, d: 1}")
    project.write("two.toml", "t.c = 2\nt.d = 2")
    arguments = "--set", "t.d=3", "--config", "one.yaml", "--config", "two.toml"
    found = config(project, *arguments, defaults={"t": {"a": 0, "b": 0}})
    assert found == {"t": {"a": 0, "b": 1, "c": 2, "d": 3}}


@pytest.mark.parametrize(
    "name, text, message",
    [
        ("c.toml", "a = 1\nb = text\n", "c.toml:2: "),
        ("c.yaml", "a:\n\tb: 1\n", "c.yaml:2: "),
        ("c.yaml", "a: 1\nb: 2\na: 3\n", "c.yaml:3: 'a' is given twice"),
        ("c.yaml", "s:\n  1.1: a\n  1.10: b\n", "c.yaml:3: YAML takes 1.1 and 1.10 for the same"),
        ("c.yaml", "s: [2.1, 2.1, 2.10]\n", "c.yaml:1: YAML takes 2.1 and 2.10 for the same"),
        ("c.yaml", "- a\n", "not a table"),
        ("c.json", '{"a": 1\n"b": 2}', "c.json:2: "),
        ("c.json", '{"a": 1, "a": 2}', "'a' is given twice"),
        ("c.ini", "a = 1", "Name it .toml, .yaml or .json"),
    ],
)
def test_bad_files(project, name, text, message):
    project.workflow("")
    project.write(name, text)
    assert message in project.run("--config", name, expect=2).stderr


class TestMistypedKey:
    @pytest.fixture(autouse=True)
    def workflow(self, project):
        project.write("c.yaml", "align: {seed: 1}\nsamples: {ctrl_a: x}\nrun1: 1")
        project.write("helpers.py", "def later(config): return config['thresholds']")
        project.write(
            "workflow.py",
            "import helpers, jobyard\nwf = jobyard.Workflow(dict(threshold=5))\n"
            "print(wf.config.get('epochs'), wf.config['align']['seed'])",
        )

    @pytest.mark.parametrize(
        "key, meant",
        [
            ("treshold", "threshold"),
            ("Epochs", "epochs"),
            ("align.sed", "align.seed"),
            ("aling.seed", "align.seed"),
            ("seed", "align.seed"),
        ],
    )
    def test_it_is_refused(self, project, key, meant):
        reply = project.run("--config=c.yaml", f"--set={key}=1", expect=2)
        assert f"Did you mean '{meant}'?" in reply.stderr

    def test_other_keys_are_not(self, project):
        keys = "threshold", "thresholds", "samples.ctrl_b", "run2", "colour", "epochs"
        reply = project.run("-n", "--config=c.yaml", *(f"--set={key}=7" for key in keys))
        assert reply.stderr == "7 1\n"


def test_a_setting_needs_a_value(project):
    project.workflow("")
    assert "Write --set NAME=VALUE" in project.run("--set", "data", expect=2).stderr


def test_an_invisible_character_in_the_settings_is_shown(project):
    project.workflow("wf.job('a')")
    project.write("jobyard.toml", "[policy]\nretries\u00a0= 2\n")
    text = project.run(expect=2).stderr
    assert "jobyard.toml:2: " in text and r"it has '\xa0'" in text
