"""Tar streams: what a real tar never sends, and the sh that writes them on a node."""

import contextlib
import io
import os
import shutil
import subprocess
import tarfile
from functools import partial

import pytest

from jobyard.backends.ssh_transport import SshTransport
from jobyard.model.errors import JobyardError
from jobyard.transfer.archive import PACK, as_arguments, unpack
from jobyard.transfer.tree import list_tree


@pytest.mark.parametrize(
    ("name", "kind", "link"),
    [
        ("other", tarfile.REGTYPE, ""),
        ("out-too", tarfile.REGTYPE, ""),
        ("out/../../escaped", tarfile.REGTYPE, ""),
        ("{root}/escaped", tarfile.REGTYPE, ""),
        ("out", tarfile.SYMTYPE, ".."),
        ("out", tarfile.LNKTYPE, "../mine"),
        ("out", tarfile.FIFOTYPE, ""),
    ],
)
def test_an_archive_can_make_only_the_asked_files(tmp_path, name, kind, link):
    (tmp_path / "mine").touch()
    member, stream = tarfile.TarInfo(name.format(root=tmp_path)), io.BytesIO()
    member.type, member.linkname = kind, link
    with tarfile.open(fileobj=stream, mode="w") as archive:
        archive.addfile(member)
    stream.seek(0)
    is_left_out = kind in (tarfile.SYMTYPE, tarfile.FIFOTYPE)
    with contextlib.nullcontext() if is_left_out else pytest.raises(tarfile.ExtractError):
        unpack(stream, str(tmp_path / "staging"), ["out"])
    assert {path.name for path in tmp_path.rglob("*")} <= {"mine", "staging"}


@pytest.mark.parametrize("path", ["", ".", "..", "a/../..", "/a"])
def test_paths_must_lie_inside_the_folder(path):
    with pytest.raises(ValueError, match="inside the folder"):
        as_arguments([path])


@pytest.mark.parametrize("host", ["", "-V", "two words", "a/b"])
def test_a_host_name_is_never_an_option_or_a_path(host):
    with pytest.raises(JobyardError, match="not a host name"):
        SshTransport(host)


@pytest.fixture(params=["sh", "busybox"])
def pack_in_sh(request, tmp_path):
    """Runs `PACK` on the folder `out`, as a user who cannot read everything."""
    path = os.environ["PATH"]
    if request.param == "busybox":
        if not (busybox := shutil.which("busybox")):
            assert not os.environ.get("JOBYARD_TEST_ALL"), "BusyBox is not installed"
            pytest.skip("BusyBox is not installed")
        (path := tmp_path / "bin").mkdir()
        for name in "sh", "tar", "find", "grep":
            (path / name).symlink_to(busybox)
    (tmp_path / "out/deep").mkdir(parents=True)
    (tmp_path / "out/deep/file").write_text("text")
    command = ["sh", "-c", f"{PACK}pack ./out ./absent"]
    if not os.geteuid():
        command = [
            shutil.which("setpriv"),
            "--bounding-set=-dac_override,-dac_read_search",
            *command,
        ]
    return partial(subprocess.run, command, cwd=tmp_path, env={"PATH": path}, capture_output=True)


def test_sh_packs_what_python_would(tmp_path, pack_in_sh):
    (tmp_path / "out/dangling").symlink_to("nowhere")
    (tmp_path / "out/itself").symlink_to("itself")
    (tmp_path / "out/again").symlink_to("deep")
    os.mkfifo(tmp_path / "out/pipe")
    reply = pack_in_sh(check=True)
    unpack(io.BytesIO(reply.stdout), str(tmp_path / "copy"), ["out"])
    original, copy = (list(list_tree(str(tmp_path / top))) for top in ("out", "copy/out"))
    assert original == copy == ["", "again", "again/file", "deep", "deep/file"]


@pytest.mark.parametrize("name", ["deep", "deep/file"])
def test_sh_fails_if_it_cannot_read_all_of_a_folder(tmp_path, pack_in_sh, name):
    (tmp_path / "out" / name).chmod(0)
    reply = pack_in_sh()
    (tmp_path / "out" / name).chmod(0o700)
    assert reply.returncode and b"Permission denied" in reply.stderr
