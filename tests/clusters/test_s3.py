"""A site's `storage` on a real S3 server, with no cluster."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from jobyard.system.urls import StorageError
from jobyard.transfer import copying
from jobyard.transfer.storage import FILES, Storage

BUCKET = f"s3://{os.environ['TESTBED_S3_BUCKET']}"
SITE = [
    "--on",
    "cluster",
    "-o",
    "submit=false {script}",
    "-o",
    "status=true",
    "-o",
    "cancel=true {ids}",
]


@pytest.fixture
def storage(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir(".jobyard")
    return Storage(f"{BUCKET}/{os.urandom(4).hex()}")


def test_a_claim_has_one_winner_who_may_repeat_it(storage):
    storage.check()
    owners = [b"%d" % number for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda owner: storage.claim("claim", owner), owners))
    assert sum(won) == 1
    assert [storage.claim("claim", owner) for owner in owners] == won


def test_files_come_back_whole_or_not_at_all(storage, tmp_path, monkeypatch):
    names = ["empty", "a *[1]?::b@c.tar", "çedar/%20 #+"]
    (tmp_path / "çedar").mkdir()
    for number, name in enumerate(names):
        (tmp_path / name).write_text("x" * number)
    urls = {state.path: state.url for state in storage.put(dict.fromkeys(names, FILES))}
    assert sorted(storage.keys(FILES)) == sorted(map(storage.key_of, urls.values()))
    for name in names:
        os.unlink(name)
    storage.get(urls)
    assert [(tmp_path / name).read_text() for name in names] == ["", "x", "xx"]

    storage.write(storage.key_of(urls[names[1]]), b"y")
    os.unlink("empty")
    with pytest.raises(StorageError, match="damaged"):
        storage.get(urls)
    assert not os.path.exists("empty")

    def cut_short(copy, reader):
        yield reader.read(1)
        raise OSError("the disk failed")

    monkeypatch.setattr(copying.Copy, "_chunks", cut_short)
    with pytest.raises(StorageError, match="the disk failed"):
        storage.put({names[2]: "other"})
    assert storage.keys("other") == []


@pytest.mark.parametrize(
    ("storage", "variables", "words"),
    [
        ("s3://absent/runs", {}, "the bucket 'absent' does not exist"),
        (BUCKET, {"AWS_SECRET_ACCESS_KEY": "wrong"}, "denies access"),
        (BUCKET, {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "no credentials"),
        (BUCKET, {"PYTHONPATH": "without"}, "pip install 'jobyard[s3]'"),
    ],
    ids=["bucket", "wrong key", "credentials", "extra"],
)
def test_what_is_missing_is_named_before_anything_is_submitted(project, storage, variables, words):
    project.workflow("wf.job('only', shell='true')")
    project.write("without/s3fs.py", "raise ImportError")
    project.env |= variables | {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_EC2_METADATA_SERVICE_ENDPOINT": os.environ["AWS_ENDPOINT_URL"],
        "AWS_SHARED_CREDENTIALS_FILE": str(project / "none"),
        "AWS_CONFIG_FILE": str(project / "none"),
    }
    assert words in project.run(*SITE, "-o", f"storage={storage}", expect=2).stderr
    assert not (project / ".jobyard/allocations").exists()
