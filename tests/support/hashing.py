"""See which files Jobyard hashes, and hold it up in the middle of one."""

from pathlib import Path

from support.project import until

LARGE = 9 << 20


class Hashing:
    def __init__(self, project):
        self._folder = project.path.parent / "watched"
        self._folder.mkdir()
        self._log = self._folder / "hashed"
        self._log.touch()
        source = Path(__file__).with_name("watched")
        project.env |= {"WATCHED": str(self._folder), "PYTHONPATH": str(source)}

    def take(self, *, with_programs=False):
        """The names of the files that were hashed since the last call."""
        names = [one for one in self._log.read_text().split() if with_programs or one[0] != "/"]
        self._log.write_text("")
        return sorted(names)

    def hold(self, name):
        (self._folder / f"hold.{name}").touch()

    def release(self, name):
        (self._folder / f"hold.{name}").unlink()

    def await_start(self, name):
        until(lambda: name in self._log.read_text().split())


def write_sparse(path, size=LARGE, text="text"):
    with open(path, "w") as file:
        file.write(text)
        file.truncate(size)
