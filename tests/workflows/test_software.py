"""Software for each rule, with real modules, micromamba, Podman and Apptainer."""

import os
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile

import psutil
import pytest
from support.programs import need
from support.project import Project, until
from support.site_runs import calls, watch

TINY = "name: x\nchannels: [conda-forge, nodefaults]\ndependencies: [tree]\n"
# It builds until it is let go, and then leaves a program that knows its own prefix.
SLOW_CONDA = """mkdir -p "$4/bin"; echo "$4" >> "$here/builds"
until [ -e "$here/go" ]; do sleep 0.05; done; [ ! -e "$here/bad" ] || exit 3
printf '#!/bin/sh\\nls -d "%s"' "$4" > "$4/bin/tool"; chmod +x "$4/bin/tool"
"""


def test_variables_and_modules_reach_shells_and_functions_and_decide_reruns(project):
    need("modulecmd")
    for version in "1", "2":
        project.write(f"modules/tool/{version}", f"#%Module\nsetenv TOOL {version}\n")
    project.env["MODULEPATH"] = str(project / "modules")
    text = """
        import os
        software = dict(env={"WORD": "it's $HOME\\n", "OMP_NUM_THREADS": 7}, modules="tool/1")
        wf.job("shell", output="a", shell='echo "$WORD$TOOL$OMP_NUM_THREADS" > a', **software)
        wf.job("plain", output="c", shell='echo "${TOOL:-none}" > c')
        wf.job("strict", shell="false | true", env={"PATH": "/bin"}, success_codes=[1])
        @wf.job("function", output="b", **software)
        def function(job):
            job.output[0].write_text(os.environ["WORD"] + os.environ["TOOL"])
    """
    project.workflow(text)
    project.run()
    assert [project.read(name) for name in "abc"] == ["it's $HOME\n17\n", "it's $HOME\n1", "none\n"]
    assert project.history("strict")[0]["exit_code"] == 1
    project.workflow(text.replace("tool/1", "tool/2"))
    reasons = {job["id"]: job["reason"] for job in project.json("run", "-n")["jobs"]}
    changed = "parameter software modules changed from tool/1 to tool/2"
    assert reasons == {"shell": changed, "function": changed}
    project.workflow(text.replace("tool/1", "absent"))
    assert "the module absent could not be loaded" in project.run(expect=1).text


@pytest.mark.parametrize(
    "setting, message",
    [
        ('env={"A B": 1}', "'A B' is not a variable's name"),
        ('modules=["a;b"]', "'a;b' is not a module's name"),
        ('conda="absent.yaml"', "no conda environment file 'absent.yaml'"),
        ('container="--privileged"', "container cannot be '--privileged'"),
        ('container="absent.sif"', "there is no image 'absent.sif'"),
    ],
)
def test_bad_software_is_refused(project, setting, message):
    project.workflow(f'wf.job("a", shell="true", {setting})')
    said = project.run(expect=2).stderr
    assert "workflow.py:2" in said and message in said


@pytest.mark.parametrize(
    "setting, variable",
    [('container="debian:12"', "JOBYARD_CONTAINER_RUNTIME"), ('conda="mine"', "JOBYARD_CONDA")],
)
def test_software_that_nothing_here_can_set_up_is_refused(project, setting, variable):
    project.env |= {variable: "absent", "MAMBA_EXE": "", "CONDA_EXE": ""}
    project.workflow(f'wf.job("a", shell="touch ran")\nwf.job("b", shell="true", {setting})')
    said = project.run(expect=2).stderr
    assert "workflow.py:3" in said and "needs absent, which this machine lacks" in said
    assert not (project / "ran").exists()
    project.run("a")


def test_a_hundred_jobs_share_one_real_conda_environment(project):
    need("micromamba")
    watch(project, "micromamba")
    project.env["JOBYARD_CONDA"] = "micromamba"
    project.write("tiny.yaml", TINY)
    project.workflow("""
        import subprocess
        wf.rule("use", output="out/{i}", conda="tiny.yaml", shell="type -p tree > {output}")
        wf.target(expand("out/{i}", i=range(100)))
        @wf.job("function", output="version", conda="tiny.yaml")
        def function(job):
            job.output[0].write_bytes(subprocess.check_output(["tree", "--version"]))
    """)
    first = project.json("run", "-n")["jobs"][0]
    assert (first["id"], calls(project, "micromamba")) == ("software[tiny.yaml]", 0)
    assert "not built yet" in project.jobyard("why", first["id"]).stdout
    project.run("-j", 2, seconds=600)
    assert calls(project, "micromamba") == 1
    (program,) = {project.read(f"out/{i}").strip() for i in range(100)}
    assert program.startswith(str(project / ".jobyard/software"))
    assert project.read("version").startswith("tree v")

    prefix = os.path.dirname(os.path.dirname(program))
    project.env["MAMBA_ROOT_PREFIX"] = str(project / "root")
    (project / "root/envs").mkdir(parents=True)
    (project / "root/envs/mine").symlink_to(prefix)
    project.workflow(
        'for n in "mine", "absent": wf.job(n, conda=n, shell="$CONDA_PREFIX/bin/tree --version")',
        "named.py",
    )
    assert "absent'" in project.run("named.py", "-k", expect=1).text
    assert project.states() == {"mine": "done", "absent": "failed"}

    shutil.rmtree(project / ".jobyard/software")
    project.write("tiny.yaml", "# a remark\n" + TINY.replace("name: x", "name: y"))
    assert "Nothing to do" in project.run().stdout
    project.write("tiny.yaml", TINY.replace("tree", "tree, xz"))
    assert "software conda changed" in project.jobyard("why", "function").stdout


def test_a_half_built_environment_is_never_used_and_projects_share_one(project, tmp_path):
    (tmp_path / "other").mkdir()
    other, cache = Project(tmp_path / "other"), tmp_path / "the cache"
    project.write("micromamba", f"#!/bin/sh\nhere={project.path}\n{SLOW_CONDA}")
    (project / "micromamba").chmod(0o755)
    for one in project, other:
        one.env |= {"JOBYARD_CONDA": str(project / "micromamba"), "JOBYARD_SOFTWARE_CACHE": cache}
        one.write("e.yaml", TINY)
    project.workflow('wf.job("use", output="out", conda="e.yaml", shell="tool > out")')
    other.workflow("""
        wf.rule("decide", output="list", decides=True, shell="echo out > list")
        wf.rule("use", output="out", conda="e.yaml", shell="tool > out")
        wf.rule("all", input=lambda w: open(wf.outputs_of("decide")[0]).read().split())
        wf.target(); wf.job("end", after="all", shell="true")
    """)
    project.write("go")
    project.write("bad")
    assert "e.yaml could not be built" in project.run(expect=1).text
    assert project.states()["use"] == "waiting" and not builds_in(cache)
    for name in "go", "bad":
        (project / name).unlink()

    killed = project.start()
    until(lambda: len(project.lines("builds")) == 2)
    killed.kill()
    until(lambda: not project.kill_processes())
    try:
        runs = [other.start()]
        until(lambda: len(project.lines("builds")) == 3)
        runs.append(project.start())
        until(lambda: "waiting for" in project.jobyard("logs", "software", expect=None).stdout)
        project.write("go")
        for run in runs:
            run.finish()
        assert other.states()["software[e.yaml]"] == "done"  # though it was found in mid-run
    finally:
        other.close()
    *_, prefix = builds = project.lines("builds")
    assert len(builds) == 3 and project.lines("out") == other.lines("out") == [prefix]
    assert len(builds_in(cache)) == 2  # it and its link


def test_environments_are_built_one_at_a_time(project):
    project.write("micromamba", f"#!/bin/sh\nhere={project.path}\n{SLOW_CONDA}")
    (project / "micromamba").chmod(0o755)
    project.env["JOBYARD_CONDA"] = str(project / "micromamba")
    for name in "ab":
        project.write(f"{name}.yaml", TINY.replace("tree", name))
    project.workflow('for n in "ab": wf.job(n, output=n, conda=f"{n}.yaml", shell=f"tool > {n}")')
    run = project.start("-j", 2)
    logs = [("logs", f"software[{name}.yaml]") for name in "ab"]
    until(lambda: any("waiting for" in project.jobyard(*one, expect=None).stdout for one in logs))
    until(lambda: len(project.lines("builds")) == 1)
    project.write("go")
    run.finish()
    assert sorted(project.lines("a") + project.lines("b")) == sorted(project.lines("builds"))


def builds_in(cache):
    return [path for path in cache.iterdir() if ".use" not in path.name]


def test_the_environment_that_was_used_longest_ago_goes_unless_it_is_in_use(project, tmp_path):
    (tmp_path / "other").mkdir()
    other, cache = Project(tmp_path / "other"), tmp_path / "software"
    tool = 'mkdir "$4"; head -c 1M /dev/zero >"$4/data"; echo "$6" >>builds'
    project.write("micromamba", f"#!/bin/sh\n{tool}")
    (project / "micromamba").chmod(0o755)
    for one in project, other:
        one.env |= {"JOBYARD_CONDA": str(project / "micromamba"), "JOBYARD_SOFTWARE_CACHE": cache}
        one.workflow("""
            shell = "until [ -e go ]; do touch waiting; sleep 0.05; done; ls $CONDA_PREFIX/data"
            for name in "abcd":
                wf.job(name, conda=f"{name}.yaml", shell=shell)
        """)
        for name in "abcd":
            one.write(f"{name}.yaml", TINY.replace("tree", name))
    project.write("jobyard.toml", '[cache]\nsoftware_size = "3500K"\n')
    project.write("go")
    try:
        long = other.start("d")
        until((other / "waiting").exists)
        for name in "abacab":
            project.run(name, "--force", name)
        assert project.lines("builds") == [f"{name}.yaml" for name in "abcb"]
        other.write("go")
        long.finish()
    finally:
        other.close()


@pytest.fixture
def archive(project, tmp_path):
    """An image of BusyBox alone, in a store of this test's own."""
    podman, root = need("podman"), tmp_path / "root"
    (root / "bin").mkdir(parents=True)
    shutil.copy(need("busybox"), root / "bin")
    for name in subprocess.check_output(["busybox", "--list"], text=True).split():
        if name != "busybox":
            (root / "bin" / name).symlink_to("busybox")
    (root / "marker").write_text("inside\n")
    with tarfile.open(tmp_path / "root.tar", "w") as tar:
        tar.add(root, ".")
    runroot = tempfile.mkdtemp()  # Podman takes 50 characters
    (tmp_path / "storage.conf").write_text(
        f'[storage]\ndriver="vfs"\ngraphroot="{tmp_path}/store"\nrunroot="{runroot}"\n'
    )
    (tmp_path / "containers.conf").write_text(
        '[containers]\nnetns="none"\ndefault_ulimits=[]\n'
        f'[engine]\nruntime="runc"\nevents_logger="none"\n'
        f'cgroup_manager="cgroupfs"\ntmp_dir="{runroot}/tmp"\n'
    )
    project.env |= {
        "CONTAINERS_STORAGE_CONF": str(tmp_path / "storage.conf"),
        "CONTAINERS_CONF": str(tmp_path / "containers.conf"),
        "APPTAINER_NO_PRIVS": "1",  # as root it asks for all, which a CI machine may lack
        "APPTAINER_CACHEDIR": str(tmp_path / "apptainer"),
        "APPTAINER_CONFIGDIR": str(tmp_path / "apptainer"),
    }
    for words in (
        ["import", "-q", tmp_path / "root.tar", "localhost/tiny"],
        ["save", "-q", "-o", project / "tiny.tar", "localhost/tiny"],
    ):
        subprocess.run([podman, *words], env=project.env, check=True, capture_output=True)
    yield "docker-archive:tiny.tar"
    subprocess.run([podman, "rm", "-af", "-t0"], env=project.env, capture_output=True)
    shutil.rmtree(runroot, ignore_errors=True)


def sleeping_in(project):
    wanted = {"cmdline": ["sleep", "987"], "cwd": str(project.path)}
    return [one for one in psutil.process_iter(list(wanted)) if one.info == wanted]


def test_a_submit_files_image(project, archive, tmp_path):
    project.env |= {"JOBYARD_CONTAINER_RUNTIME": "podman", "WANTED": "yes", "UNWANTED": "no"}
    (tmp_path / "far").mkdir()
    (tmp_path / "data").write_text("data\n")
    project.write("show.sh", '#!/bin/sh\ncat /marker data; echo "$WANTED$UNWANTED" > made')
    project.write(
        "job.sub",
        "universe = docker\ndocker_image = localhost/tiny\nexecutable = show.sh\ngetenv = WANTED\n"
        "transfer_input_files = ../data\noutput = ../far/new/out\nqueue",
    )
    project.run("job.sub")
    assert (tmp_path / "far/new/out").read_text() == "inside\ndata\n"
    assert project.read("made") == "yes\n"


@pytest.mark.parametrize("runtime", ["podman", "apptainer"])
def test_a_real_container(project, archive, tmp_path, runtime):
    need(runtime)
    project.env["JOBYARD_CONTAINER_RUNTIME"] = runtime
    (far := tmp_path / 'it\'s, "far": away').write_text("data\n")
    (project / "link").symlink_to(far)
    project.workflow(f"""
        wf.rule("use", input="link", output="out/{{i}}", container={archive!r}, env={{"A": "$b c"}},
                shell='cat /marker link > {{output}}; echo "$A $JOBYARD_JOB" >> {{output}}')
        wf.job("staged", input="link", output="staged", scratch="1M", container={archive!r},
               shell="cp {{input}} {{output}}")
        wf.target("out/1", "out/2")
        wf.job("exit", container={archive!r}, shell="echo oh >&2; exit 7")
        wf.job("function", container={archive!r})(lambda job: None)
    """)
    (pool := tmp_path / "pool").mkdir()
    local = str(runtime == "podman").lower()
    project.write("jobyard.toml", f'[pools.a]\npath="{pool}"\ncapacity="9M"\nnode_local={local}')
    said = project.run("-k", expect=1).text
    assert project.read("staged") == "data\n"
    assert project.read("out/2") == "inside\ndata\n$b c use[i=2]\n"
    assert "exit code 7" in said and "a function job needs python3" in said
    fetches = [one["job"] for one in project.history() if one["rule"] == "software"]
    assert fetches == [f"software[{archive}]"]

    image = "localhost/tiny" if runtime == "podman" else str(next(project.path.rglob("image.sif")))
    project.workflow(f'wf.job("long", container={image!r}, shell="touch began; sleep 987; :")')
    run = project.start("--grace", "1s")
    until((project / "began").exists)
    sleepers = until(lambda: sleeping_in(project))
    run.signal(signal.SIGINT)
    run.finish(130)
    until(lambda: not any(one.is_running() for one in sleepers))


def test_a_function_uses_the_python_of_its_container_under_a_mock_docker(project):
    """The mock runs the command on this machine."""
    project.write(
        "bin/docker",
        '#!/bin/sh\necho "$*" >> docker.log; [ "$1" = image ] && exit 1; [ "$1" = run ] || exit 0\n'
        'until [ "$1" = debian:12 ]; do shift; done; shift; exec sh "$@"',
    )
    (project / "bin/docker").chmod(0o755)
    python = project / "bin/python{}.{}".format(*sys.version_info)
    python.symlink_to(os.path.realpath(sys.executable))
    project.env["JOBYARD_CONTAINER_RUNTIME"] = str(project / "bin/docker")
    project.env["PATH"] = f"{project / 'bin'}:{project.env['PATH']}"
    project.write("helper.py", "WORD = 'found'")
    project.write("sheet.csv", "id,x\n007,y")
    project.workflow("""
        import sys, helper
        samples = read_samples("sheet.csv")
        @wf.job("function", output="out", container="docker://debian:12")
        def function(job):
            shared = any("site-packages" in one and "venv" in one for one in sys.path)
            job.output[0].write_text(f"{sys.executable} {helper.WORD} {samples['007'].x} {shared}")
    """)
    project.run()
    assert project.read("out") == f"{python} found y False"
    log = project.lines("docker.log")
    assert log.count("pull debian:12") == 1 and f"--user {os.getuid()}:" in log[-1]


@pytest.mark.parametrize("runtime", ["podman", "apptainer"])
def test_a_shell_in_a_real_container(project, archive, runtime):
    need(runtime)
    project.env["JOBYARD_CONTAINER_RUNTIME"] = runtime
    project.workflow(f'wf.job("a", output="out", container={archive!r}, shell="cat /marker >out")')
    reply = project.jobyard("shell", "a", stdin="cat /marker; run-job; exit 4\n", expect=4)
    assert reply.stdout.endswith("inside\n") and project.read("out") == "inside\n"
