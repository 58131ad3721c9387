"""What a real tar never sends."""

import io
import tarfile
from pathlib import PurePosixPath

import pytest

from jobyard.backends.ssh_archive import outermost, unpack
from jobyard.backends.ssh_transport import SshTransport
from jobyard.model.errors import JobyardError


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
    with pytest.raises(tarfile.ExtractError):
        unpack(stream, tmp_path / "staging", {PurePosixPath("out")})
    assert {path.name for path in tmp_path.rglob("*")} <= {"mine", "staging"}


@pytest.mark.parametrize("path", ["", ".", "..", "a/../..", "/a"])
def test_paths_must_lie_inside_the_folder(path):
    with pytest.raises(ValueError, match="inside the folder"):
        outermost([path])


@pytest.mark.parametrize("host", ["", "-V", "two words", "a/b"])
def test_a_host_name_is_never_an_option_or_a_path(host):
    with pytest.raises(JobyardError, match="not a host name"):
        SshTransport(host)
