"""A project on the network file system of tests/clusters/testbeds/sharedfs.sh."""

import contextlib
import os
import tempfile
from pathlib import Path

from support.project import JOBYARD, Project


class SharedProject(Project):
    """Jobyard runs in `path`, behind each machine's caches. `project / name` is on the server.

    The user's home is on the same file system, as on most clusters.
    """

    def __init__(self, prefix):
        root = Path(tempfile.mkdtemp(prefix=f"{prefix}.", dir=os.environ["SHAREDFS"]))
        super().__init__(root)
        self._on_server = Path(os.environ["SHAREDFS_SERVER"], root.name, self.path.name)

    def __truediv__(self, name):
        return self._on_server / name

    def write(self, name, text=""):
        """As a user on the login side does, so that its caches know."""
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        os.close(os.open(path.parent, os.O_RDONLY))  # the test may have renamed it on the server
        path.write_text(text)

    @contextlib.contextmanager
    def on_node(self, node):
        """The commands that start inside this block run on that node of Slurm."""
        self.command = ["srun", "--quiet", f"--nodelist={node}", *JOBYARD]
        try:
            yield
        finally:
            self.command = JOBYARD
