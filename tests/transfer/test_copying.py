"""The copy code, in this process."""

import os
import shutil
from pathlib import Path

import pytest

from jobyard.transfer.copying import Copy, CopyError


@pytest.fixture
def tree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("tree/deep/empty").mkdir(parents=True)
    Path("tree/deep/é [1].txt").write_text("one")
    Path("tree/run").write_text("three")
    Path("tree/run").chmod(0o750)
    Path("tree/alias").symlink_to("run")


def test_a_tree_keeps_its_shape_modes_and_times_and_a_folder_is_added_to(tree):
    Path("tree/loop").symlink_to(".")
    Path("old").mkdir()
    Path("old/mine").write_text("kept")
    reports = []
    copy = Copy([("tree", "new/tree"), ("tree", "old"), ("tree/run", "file://single")])
    copy.run(lambda *report: reports.append(report))
    assert reports[-1] == (31, 31) and copy.size == 31
    for root in "new/tree", "old":
        assert Path(root, "deep/é [1].txt").read_text() == "one"
        assert Path(root, "deep/empty").is_dir() and os.readlink(f"{root}/loop") == "."
        assert not Path(root, "alias").is_symlink()
    assert Path("old/mine").read_text() == "kept"
    made, original = os.stat("single"), os.stat("tree/run")
    assert (made.st_mode, made.st_mtime_ns) == (original.st_mode, original.st_mtime_ns)


def test_urls_work_at_either_end(tree, tmp_path):
    there = f"memory://{tmp_path.name}"
    Copy([("tree", f"{there}/a"), ("tree/run", f"{there}/run")]).run()
    Copy([(f"{there}/run", f"{there}/a/more")]).run()
    Copy([(f"{there}/a", "back")]).run()
    assert sorted(os.listdir("back")) == ["alias", "deep", "more", "run"]
    assert Path("back/deep/é [1].txt").read_text() == "one"
    with pytest.raises(CopyError, match="absent to x: No such file"):
        Copy([(f"{there}/absent", "x")])


def test_a_bad_copy_of_one_file_gives_none_its_name(tree, monkeypatch):
    pairs = [("tree/deep", "out/deep"), ("tree/run", "out/run")]
    copy = Copy(pairs)
    Path("tree/run").write_text("longer now")
    with pytest.raises(CopyError, match="tree/run to out/run: it changed"):
        copy.run()
    with pytest.raises(CopyError, match="differs from the original in size"):
        Copy(pairs).run(copier=lambda _, draft: Path(draft).write_text("x"))
    sync = os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: (os.pwrite(file, b"?", 0), sync(file)))
    with pytest.raises(CopyError, match="the copy differs"):
        Copy(pairs).run()
    assert os.listdir("out") == []


def test_two_jobs_can_send_their_folders_to_one_new_folder_at_once(tree):
    Path("other/deep").mkdir(parents=True)
    Path("other/deep/theirs").write_text("two")
    second = [Copy([("other", "results")], owner="second")]

    def meanwhile(copied, total):
        while copied == total and second:  # all is drafted, and nothing has its name
            second.pop().run()

    Copy([("tree", "results")], owner="first").run(meanwhile)
    Copy([("tree/run", "both/run"), ("tree/deep", "both"), ("other/deep", "both")]).run()
    assert sorted(os.listdir("results/deep")) == ["empty", "theirs", "é [1].txt"]
    assert sorted(os.listdir("both")) == ["empty", "run", "theirs", "é [1].txt"]
    assert sorted(os.listdir()) == ["both", "other", "results", "tree"]


def test_links_to_folders_lead_somewhere_once_the_source_has_gone(tree):
    Path("buffer/out/own").mkdir(parents=True)
    Path("buffer/work").mkdir()
    Path("buffer/work/result").write_text("dear")
    Path("buffer/work/again").symlink_to(".")
    Path("buffer/out/near").symlink_to(os.path.abspath("buffer/work"))
    Path("buffer/out/inner").symlink_to(os.path.abspath("buffer/out/own"))
    Path("buffer/out/far").symlink_to("../../tree")
    Copy([("buffer/out", "a/b/out")], temporary="buffer").run()
    shutil.rmtree("buffer")
    assert Path("a/b/out/near/result").read_text() == "dear"
    assert os.readlink("a/b/out/inner") == "own"
    assert os.readlink("a/b/out/far") == os.path.realpath("tree")
