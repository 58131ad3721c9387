"""What a shell command is given, and what it then means."""

import subprocess

import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from jobyard import Workflow
from jobyard.formats.builder import blueprint_of
from jobyard.model.job import Setting
from jobyard.model.resources import Resources

# Each prints the value, and nothing else.
CONTEXTS = [
    "printf %s VALUE",
    "printf %s 'VALUE'",
    'printf %s "VALUE"',
    "printf %s $'VALUE'",
    'x=VALUE; printf %s "$x"',
    'x=(a VALUE); printf %s "${x[1]}"',
    "printf %s VALUE>&1",
    'e=; printf %s "$eVALUE"',
    'x="$(printf %s. VALUE)"; printf %s "${x%.}"',
    'x="$(printf %s. "VALUE")"; printf %s "${x%.}"',
    'x=`printf %s. VALUE`; printf %s "${x%.}"',
    'x=`printf %s. "VALUE"`; printf %s "${x%.}"',
    'x="`printf %s. VALUE`"; printf %s "${x%.}"',
    'x="`printf %s. "VALUE"`"; printf %s "${x%.}"',
    'printf %s "${unset:-VALUE}"',
    'x=${unset:-VALUE}; printf %s "$x"',
    'x=VALUE-VALUE; printf %s "${x%-VALUE}"',
    'x="a #"; : ${x// #/}; printf %s VALUE',
    ": $(( (1<<2) + 1 ))\nprintf %s VALUE",
    "cat <(printf %s VALUE)",
    'x="$(case a in a) printf %s. VALUE;; esac)"; printf %s "${x%.}"',
    "# it's a comment\nprintf %s VALUE # that's another",
    'IFS= read -rd "" x <<< VALUE || printf %s "${x%?}"',
    'IFS= read -rd "" x <<END_OF_IT || printf %s "${x%?}"\nVALUE\nEND_OF_IT',
    "IFS= read -rd '' x <<'END_OF_IT' || printf %s \"${x%?}\"\nVALUE\nEND_OF_IT",
    ": <<A <<'B'\nit's\nA\n\"\nB\nprintf %s VALUE",
]


def command_for(shell, **params):
    wf = Workflow()
    wf.job("job", shell=shell, params=params)
    (job,) = blueprint_of(wf).jobs
    return job.rule.command(job, Setting(Resources()))


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.text(" \t\n'\"\\$`!#&;|<>(){}[]*?~=%/-a1é", max_size=12))
@example("1")
@example("$(echo x) `echo y` $HOME")
@example('\\"')
def test_a_value_reaches_bash_unchanged_in_every_context(value):
    assume("<(" not in value and ">(" not in value)  # refused inside ${...}
    commands = [command_for(shell.replace("VALUE", "{params.v}"), v=value) for shell in CONTEXTS]
    script = "\nprintf '\\0'\n".join(commands)
    done = subprocess.run(["bash", "-euo", "pipefail", "-c", script], capture_output=True)
    assert not done.stderr
    printed = dict(zip(CONTEXTS, done.stdout.decode().split("\0"), strict=True))
    assert printed == dict.fromkeys(CONTEXTS, value)


@pytest.mark.parametrize(
    "shell",
    [
        "awk '{print $1}' ${HOME} ${input} {a,b} {1..3}",
        "find . -exec ls {} +",
        """jq '{name: .x, "input": 1}'""",
        "f() { echo; }",
    ],
)
def test_other_braces_are_left_alone(shell):
    assert command_for(shell) == shell


@pytest.mark.parametrize(
    "placeholder, value, text",
    [
        ("{params.v}", ["a b", 2], "'a b' 2"),
        ("{params.v}", "", "''"),
        ("{params.v:raw}", "-a  *", "-a  *"),
        ("{params.v[1]}", "xy".partition("y"), "y"),
        ("{params.v.read-length}", {"read-length": 5}, "5"),
        ("$(( {params.v} + {cores} ))", -3, "$(( -3 + 1 ))"),
        ("{{params.v}}", 1, "{params.v}"),
    ],
)
def test_forms_of_parameters(placeholder, value, text):
    assert command_for(placeholder, v=value) == text


def test_every_placeholder(project):
    project.write("a.in")
    project.write("x")
    project.write("y")
    project.workflow("""
        wf.rule("show", input={"main": "{s}.in", "rest": ["x", "y"]},
                output={"text": "{s}.out", "log": "logs/{s}.log"}, cores=2, memory="1G",
                params={"fixed": 7, "upper": lambda w: w.s.upper(), "group": "ID:{s} {t}"},
                shell='''
                    touch {scratch}/file {output.log}
                    printf '%s\\\\n' "{input}" {input.main} "{input.rest}" {input[2]} \\\\
                        {input.rest[0]} {output[1]} {wildcards.s} {params.fixed} {params.upper} \\\\
                        {params.group} {cores} {memory_mb} {attempt} > {output.text}
                ''')
    """)
    project.run("a.out", "-j", 2)
    assert project.lines("a.out") == [
        *("a.in x y", "a.in", "x y", "y", "x", "logs/a.log"),
        *("a", "7", "A", "ID:a {t}", "2", "1024", "1"),
    ]


def test_input_functions_give_paths_lists_or_names(project):
    for name in "a1", "a2", "ref":
        project.write(name, name + " ")
    project.workflow("""
        wf.rule("named", input={"ref": lambda w: "ref", "reads": lambda w: [w.s + "1", w.s + "2"]},
                output="{s}.named", shell="cat {input.reads} {input.ref} > {output}")
        wf.rule("whole", input=lambda w: {"one": w["s"] + "1", "two": w.s + "2"},
                params=lambda w: {"word": w.s}, output="{s}.whole",
                shell="(cat {input.two} {input.one}; printf {params.word}) > {output}")
    """)
    project.run("a.named", "a.whole")
    assert (project.read("a.named"), project.read("a.whole")) == ("a1 a2 ref ", "a2 a1 a")


def test_awkward_file_names(project):
    names = ["two words", "it's", "-n", "$HOME", "{x}", "a,b", "*", "日本", "new\nline", "back\\"]
    for name in names:
        project.write(f"{name}.in", name)
    project.workflow("""
        wf.rule("copy", input="{x}.in", output="{x}.out", shell="cp {input} {output}")
        wf.rule("all", input=expand("{x}.out", x=glob_wildcards("{x}.in").x), output="all",
                shell="cat {input} > {output}")
    """)
    project.run()
    assert project.read("all") == "".join(sorted(names))
    assert "Nothing to do" in project.run().stdout


def test_a_command_means_what_it_does_in_bash_even_where_no_shell_is_started(project):
    project.write("bare", "echo no interpreter named\n")
    project.write("locked", "echo never\n")
    (project / "bare").chmod(0o755)
    commands = [
        *("./bare", "./locked", "no-such-program", "/", "echo -e a --help", "true --help"),
        *("pwd", "printenv PWD", "X=1 printenv X", "ls -d ~ b*", "exit 3", "type cd", "expr 1 = 2"),
        *("false | true", "echo $unset_variable", "false; echo on", "yes | head -1", "cat"),
    ]
    project.workflow(f"for n, line in enumerate({commands!r}): wf.job(f'c{{n}}', shell=line)")
    project.run("-k", expect=1)
    logs = {log["job"]: log["output"] for log in project.json("logs")["logs"]}
    states = project.states()
    for number, command in enumerate(commands):
        bash = subprocess.run(
            ["bash", "-euo", "pipefail", "-c", command],
            cwd=project.path,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        ours = logs[f"c{number}"], states[f"c{number}"] == "done"
        assert ours == (bash.stdout, bash.returncode == 0), command
