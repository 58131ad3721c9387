"""Giving a draft its name."""

from pathlib import Path

import pytest

from jobyard.transfer.rename import put_in_place


def make(path, text, *, is_folder):
    (file := Path(path, "file") if is_folder else Path(path)).parent.mkdir(exist_ok=True)
    file.write_text(text)
    return file


@pytest.mark.parametrize("old_is_folder", [False, True])
@pytest.mark.parametrize("is_folder", [False, True])
def test_a_draft_replaces_anything_while_the_gate_stands(tmp_path, old_is_folder, is_folder):
    draft, final = str(tmp_path / "draft"), str(tmp_path / "final")
    old = make(final, "old", is_folder=old_is_folder)
    make(draft, "new", is_folder=is_folder)

    def gate(path):
        return f"{tmp_path}/gate/../{Path(path).name}"

    with pytest.raises(FileNotFoundError):
        put_in_place(draft, final, gate)
    assert old.read_text() == "old"
    (tmp_path / "gate").mkdir()
    put_in_place(draft, final, gate)
    assert Path(final, "file" * is_folder).read_text() == "new"
    assert sorted(one.name for one in tmp_path.iterdir()) == ["final", "gate"]
