"""Lists of commands, and how the command line tells a FILE from a TARGET."""

import subprocess

import pytest
from support.project import JOBYARD

from jobyard import JobyardError
from jobyard.formats import command_list


def test_only_new_lines_run(project):
    project.write("commands.txt", "echo a >> ran\n\n# a comment\necho b >> ran\necho b >> ran\n")
    project.run("commands.txt")
    assert sorted(project.lines("ran")) == ["a", "b", "b"]
    project.write("commands.txt", "echo c >> ran\n  echo b >> ran\necho b >> ran\necho a >> ran")
    project.run("commands.txt")
    assert project.lines("ran")[3:] == ["c"]
    assert list(project.states().values()) == ["done"] * 4


def test_a_failed_line_alone_runs_again(project):
    project.write("jobs", "test -e ready\necho {input} >> ran\n")
    assert "command: test -e ready" in project.run("jobs", "-k", expect=1).stderr
    project.write("ready")
    assert "Ran 1 job" in project.run("jobs").stdout
    assert project.lines("ran") == ["{input}"]


def test_standard_input(project):
    project.run("-", stdin="echo a >> ran\ncat >> ran\n")
    project.run("-", stdin="echo a >> ran\necho b >> ran\n")
    assert project.lines("ran") == ["a", "b"]
    assert project.jobyard("why", "stdin").stdout.count("up to date") == 2


def test_a_pipe_is_like_standard_input(project):
    project.workflow("")
    script = '"$@" run <(echo touch made)'
    subprocess.run(["bash", "-c", script, "-", *JOBYARD], cwd=project.path, env=project.env)
    assert (project / "made").exists()
    assert "touch-made" in project.jobyard("graph").stdout


@pytest.mark.parametrize("encoding, newline", [("utf-8-sig", "\r\n"), ("utf-16", "\r")])
def test_files_as_other_systems_save_them(project, encoding, newline):
    (project / "commands.txt").write_text("touch é\ntouch b\n", encoding, newline=newline)
    jobs = project.json("run", "-n", "commands.txt")["jobs"]
    assert [job["command"] for job in jobs] == ["touch é", "touch b"]


@pytest.mark.parametrize(
    "name, data, message",
    [
        ("list.txt", b"true\necho \\\n  more\n", "list.txt:2: this line ends in a backslash"),
        ("list.txt", b"true\ntouch \xe9\n", "list.txt:2: this is not UTF-8"),
        ("list.txt", b"\x7fELF\0\0", "this is not text"),
        ("table.csv", b"true\n", "jobyard run - < table.csv"),
    ],
)
def test_what_is_no_list_is_refused(project, name, data, message):
    (project / name).write_bytes(data)
    assert message in project.run(name, expect=2).stderr


NEED_OTHER_LINES = r"""
    cd data
    cd "my data"  # it's here
    cd data || exit 1
    cd data || { echo no; exit 1; }
    mkdir -p data && cd data
    cd data; echo "now in $PWD"; date
    module load gcc && which gcc
    cd $(dirname "$(pwd | tr a b)");
    pushd data > /dev/null
    export PATH="$PWD/bin;x:$PATH"
    N=3
    A="x y" B=$(date | wc -c)
    FILES=(a b)
    source env.sh
    [ -f env.sh ] && . ./env.sh
    if [ -f env.sh ]; then source env.sh; fi
    module load gcc/12 2> /dev/null
    module purge; module load gcc
    ml gcc
    module --quiet load gcc
    read N < count
    exec > log 2>&1
    [ -d data ] || exit 1
    test -e done && exit
    [[ -d data ]] || { echo "no data" >&2; exit 1; }
    if [ ! -d data ]; then exit 1; fi
    conda activate base
    eval "$(conda shell.bash hook)"
    set -e
    umask 077
    tidy() { rm -f *.tmp; }
    wait
    sleep 5 &
    cat > notes <<END
    echo "two
    sort a |
    test -e a &&
    done < names
    cd scratch && ls
    mkdir -p s; cd s; ls -l
    source venv/bin/activate && python --version
    then
    (cd data
"""
STAND_ALONE = r"""
    cd data && ls > names
    cd data; ls; cd ..
    cd data || exit; make
    cd data && make; echo made
    N=3; echo $N > n
    (cd data; export A=1)
    N=3 ./fit
    export N=3; ./fit --rate=$N
    source env.sh && fit; conda deactivate
    echo 'cd data; A=1' "it's &" \& # don't
    echo "$(echo "it's")" $((1 << 2)) ${#HOME} $'a\'b'
    find . -exec wc {} \;
    grep a <<< "$HOME" 2>&1
    for n in 1 2; do echo $n; done
    case $USER in a) ls;; *) pwd;; esac
    fit & fit & wait
    docker run x
    setup.sh
    ./set
    ls #$ -t 1
"""


@pytest.mark.parametrize("line", NEED_OTHER_LINES.strip().split("\n    "))
def test_a_line_that_needs_others_is_refused_with_both_ways_out(line):
    with pytest.raises(JobyardError, match=r"(?s)list:2: .*\. To run .* start it with #!/bin/bash"):
        command_list.parse(f"true\n{line}\nrm -f *.csv\n", "list")


def test_lines_that_stand_alone_are_not():
    jobs = command_list.parse(STAND_ALONE + "source last.sh", "list").jobs
    assert len(jobs) == STAND_ALONE.count("\n")


def test_a_refused_list_starts_nothing(project):
    reply = project.run("-", stdin="touch made\ncd data\nls\n", expect=2)
    assert "standard input:2: `cd data` would not affect other lines" in reply.stderr
    assert not (project / "made").exists()


@pytest.mark.parametrize("name", ["list.txt", "-"])
@pytest.mark.parametrize("flag", ["--set", "--config"])
def test_a_list_takes_no_settings(project, name, flag):
    project.write("list.txt", "true")
    assert f"does not read {flag}" in project.run(name, flag, "a=1", stdin="true", expect=2).stderr


class TestFileOrTarget:
    @pytest.fixture(autouse=True)
    def workflow(self, project):
        project.workflow("""
            wf.rule("a", input=["source.txt", "data"], output="command-count.txt", shell="true")
            wf.rule("b", output=directory("{x}.parts"), shell="true")
        """)
        project.write("source.txt")
        project.write("data/file")

    @pytest.mark.parametrize(
        "name", ["command-count.txt", "./source.txt", "data/file", "x.parts/one", "a"]
    )
    def test_a_file_that_the_workflow_knows_is_never_run_as_commands(self, project, name):
        project.write(name, "touch harm\n")
        assert "touch harm" not in project.run("-n", "--keep", name).text

    def test_another_file_is_a_list(self, project):
        project.write("jobs.txt", "touch made\n")
        assert "Taking jobs.txt as a list" in project.run("jobs.txt").stderr
        assert (project / "made").exists()

    def test_data_that_it_does_not_know_is_not_run_either(self, project):
        project.write("notes.txt", "old results > kept\nsample b\ntouch harm\n")
        assert "do not start with a program" in project.run("notes.txt", expect=2).stderr

    def test_a_script_is_run_unless_the_workflow_makes_it(self, project):
        for name in "source.txt", "x.parts/job":
            project.write(name, "#!/bin/sh\ntouch made\n")
        assert "/bin/sh" not in project.run("-n", "--keep", "x.parts/job").stdout
        assert not project.run("source.txt").stderr and (project / "made").exists()

    def test_a_named_workflow_takes_targets_and_works_in_the_current_folder(self, project):
        project.workflow("wf.rule('c', output='{x}.c', shell='touch {output}')", "flows/other.py")
        project.run("flows/other.py", "1.c")
        project.run("-C", "flows", "other.py", "2.c")
        assert (project / "1.c").exists() and (project / "flows/2.c").exists()
