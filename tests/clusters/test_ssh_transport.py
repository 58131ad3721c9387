import os
import random
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from jobyard.backends.ssh_transport import SshTransport
from jobyard.backends.transport import NoAnswer, Reply
from jobyard.testing import eventually, new_token

CONFIG = os.environ["TESTBED_SSH_CONFIG"]
AWKWARD = '-it\'s "café" $HOME `id` \\n!*\n%s'
# Kills the server process of this very connection.
DROP = (
    'p=$$; until [ "$(cat /proc/$p/comm)" = sshd ]; do p=$(($(ps -o ppid= $p))); done; kill -9 $p'
)

on_each_host = pytest.mark.parametrize("host", ["tb-plain", "tb-noisy", "tb-jumped", "tb-isolated"])


@pytest.fixture
def host():
    return "tb-noisy"


@pytest.fixture
def ssh(host):
    transport = SshTransport(host, CONFIG)
    yield transport
    transport.close()


def sh(ssh, script, **keywords):
    return ssh.run(["sh", "-c", script], **keywords)


def connection(ssh):
    return ssh.run(["printenv", "SSH_CONNECTION"]).stdout


def snapshot(folder):
    return {
        str(path.relative_to(folder)): (
            stat.S_IMODE(path.stat().st_mode),
            int(path.stat().st_mtime),
            path.is_file() and path.read_bytes(),
        )
        for path in folder.rglob("*")
    }


@on_each_host
def test_replies_are_exact_whatever_the_shell_and_its_chatter(ssh):
    assert ssh.run(["printf", "%s|", AWKWARD, ""]) == Reply(0, f"{AWKWARD}||", "")
    assert sh(ssh, "cat; printf oops >&2; exit 255", stdin=AWKWARD) == Reply(255, AWKWARD, "oops")
    assert ssh.run(["no-such-command"]).status == 127
    path = f"{new_token()}/{AWKWARD}"
    ssh.write(path, "#!/bin/sh\necho é\n" + "#" * 200_000, executable=True)
    assert ssh.run([path]).stdout == "é\n"


def test_inherited_scheduler_variables_are_stripped(ssh):
    names = {line.partition("=")[0] for line in ssh.run(["env"]).stdout.splitlines()}
    assert "SLURM_CONF" in names
    assert "SLURM_JOB_ID" not in names


def test_two_threads_share_one_connection_within_two_sessions(ssh, tmp_path):
    (tmp_path / "file").write_text("x")
    with ThreadPoolExecutor(4) as threads:
        copies = threads.map(
            lambda n: ssh.pull(str(tmp_path), tmp_path / str(n), ["file"]), range(2)
        )
        connections = threads.map(lambda _: connection(ssh), range(30))
        for n in range(15):
            ssh.push(tmp_path, str(tmp_path / f"pushed{n}"), ["file"])
        assert len(set(connections)) == 1
        assert list(copies) == [["file"]] * 2


@on_each_host
def test_a_dropped_link_fails_one_call_and_is_mended(ssh):
    before = connection(ssh)
    with pytest.raises(NoAnswer):
        sh(ssh, DROP)
    assert connection(ssh) not in ("", before)


def test_commands_that_hang_time_out_and_do_not_use_up_the_sessions(ssh):
    for _ in range(2):
        with pytest.raises(NoAnswer, match="timed out"):
            ssh.run(["sleep", "600"], timeout=2)
    assert ssh.run(["echo", "again"]).stdout == "again\n"


def test_a_failed_login_says_why(tmp_path):
    config = tmp_path / "config"
    config.write_text(f"User nobody\nInclude {CONFIG}\n")
    with pytest.raises(NoAnswer, match=r"cannot log in to tb-noisy.*Permission denied"):
        SshTransport("tb-noisy", str(config)).run(["true"])


def test_a_long_temporary_folder_does_not_break_the_socket(ssh, tmp_path, monkeypatch):
    (tmp_path / ("x" * 120)).mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / ("x" * 120)))
    assert connection(ssh)


@on_each_host
def test_files_go_there_and_back_unchanged(ssh, tmp_path):
    here, back, there = tmp_path / "here", tmp_path / "back", f"{new_token()}/{AWKWARD}"
    (here / "tree/empty").mkdir(parents=True)
    (here / AWKWARD).write_bytes(random.randbytes(3_000_000))
    (here / "tree/tool").write_text("run")
    (here / "tree/tool").chmod(0o751)
    os.utime(here / "tree/tool", (1e9, 1e9))
    (here / "link").symlink_to("tree/tool")
    paths = [AWKWARD, "tree", "tree/tool", "link"]
    ssh.push(here, there, paths)
    assert ssh.pull(there, back, [*paths, "absent", "tree/absent"]) == paths
    assert snapshot(back) == snapshot(here)
    assert not (back / "link").is_symlink()
    assert ssh.pull("no/such/folder", back, ["link"]) == []


@pytest.mark.parametrize("verb", ["push", "pull"])
def test_a_copy_replaces_what_has_its_name_and_nothing_else(ssh, tmp_path, verb):
    source, target = tmp_path / "source", tmp_path / "target"
    for path in ("a/new", "b", "c/new"):
        (source / path).parent.mkdir(parents=True, exist_ok=True)
        (source / path).write_text("new")
    for path in ("a/old", "b/old", "c", "other"):
        (target / path).parent.mkdir(parents=True, exist_ok=True)
        (target / path).write_text("old")
    getattr(ssh, verb)(str(source), str(target), ["a", "b", "c"])
    assert snapshot(target).keys() == {"a", "a/new", "b", "c", "c/new", "other"}


@pytest.mark.parametrize("verb", ["push", "pull"])
def test_a_copy_that_is_cut_leaves_the_old_file(ssh, tmp_path, verb):
    source, target = tmp_path / "source", tmp_path / "target"
    source.mkdir()
    target.mkdir()
    (target / "big").write_text("old")
    with open(source / "big", "wb") as file:
        file.truncate(2 << 30)
    with ThreadPoolExecutor() as threads:
        copy = threads.submit(getattr(ssh, verb), str(source), str(target), ["big"])
        eventually(lambda: list(target.glob(".*/*/big")), lambda: "the copy to start")
        with pytest.raises(NoAnswer):
            sh(ssh, DROP)
        assert isinstance(copy.exception(), NoAnswer)
    eventually(lambda: os.listdir(target) == ["big"], lambda: "the part to be removed", 20)
    assert (target / "big").read_text() == "old"


def test_a_copy_that_fails_on_either_side_moves_nothing(ssh, tmp_path):
    source, target = tmp_path / "source", tmp_path / "target"
    source.mkdir()
    (source / "good").write_bytes(bytes(3_000_000))
    (source / "secret").touch(0)
    with pytest.raises(OSError, match="Permission denied"):
        ssh.push(source, "/not-writable", ["good"])
    with pytest.raises(OSError, match="Permission denied"):
        ssh.pull(str(source), target, ["good", "secret"])
    with pytest.raises(FileNotFoundError):
        ssh.push(source, str(target), ["good", "absent"])
    eventually(lambda: not os.listdir(target), lambda: "the part to be removed", 20)
