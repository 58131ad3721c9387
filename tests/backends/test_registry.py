import pytest

from jobyard.backends.registry import backend_class, backend_names
from jobyard.backends.slurm import SlurmBackend
from jobyard.model.errors import JobyardError


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    info = tmp_path / "acme-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: acme\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[jobyard.backends]\n"
        "acme = jobyard.backends.slurm:SlurmBackend\n"
        "slurm = json:loads\n"
        "function = json:loads\n"
        "broken = acme_is_missing:Backend\n"
    )
    monkeypatch.syspath_prepend(tmp_path)


def test_a_package_can_add_a_name_and_cannot_take_ours(plugin):
    assert {"acme", "local", "slurm"} <= set(backend_names())
    assert backend_class("acme") is backend_class("slurm") is SlurmBackend


@pytest.mark.parametrize(
    ("name", "problem"),
    [("slrum", "Did you mean 'slurm'"), ("function", "not a Backend"), ("broken", "cannot load")],
)
def test_a_bad_name_or_plugin_is_explained(plugin, name, problem):
    with pytest.raises(JobyardError, match=problem):
        backend_class(name)
