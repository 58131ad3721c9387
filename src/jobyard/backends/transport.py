"""Where a back end's commands run: on this machine, or on a login node."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Sequence

from msgspec import Struct

# Set when the controller itself runs in a batch job. They would leak into its submissions.
_INHERITED = re.compile(
    r"(?!SLURM_(CONF|CONF_SERVER|JWT|CLUSTERS)$)(SLURM|SLURMD|OAR)_.*|SRUN_(CPUS_PER_TASK|DEBUG)"
    r"|_CONDOR_(JOB_(AD|IWD|PIDS)|MACHINE_AD|SCRATCH_DIR|SLOT(_NAME)?|CHIRP_CONFIG|CREDS|BIN)"
    r"|_CONDOR_(ANCESTOR_.*|Assigned.*|WRAPPER_ERROR_FILE|PROCNO|NPROCS|REMOTE_SPOOL_DIR)"
    r"|SGE_(TASK|O|STD(IN|OUT|ERR)|JOB)_.*|JOB_(ID|NAME|SCRIPT)|NSLOTS|PE_HOSTFILE"
    r"|PBS_(JOB|ARRAY|O_|NODEFILE).*|LSB_(JOB|HOSTS|MCPU).*"
    r"|CUDA_VISIBLE_DEVICES|JOBYARD_(INDEX|WORKER|TOKEN|JOB|NODE|ATTEMPT|CHECKPOINT|SMTP_PASSWORD)"
    # These are a user's own, but would contradict a job's resources or take it out of our sight.
    r"|SBATCH_(ARRAY_INX|CLUSTERS|WAIT|JOB_NAME|INPUT|OUTPUT|ERROR|OPEN_MODE|REQUEUE|SIGNAL)"
    r"|SBATCH_(EXPORT|GET_USER_ENV|GRES|GPUS|(MEM|CPU|CPUS|GPUS|TRES)_.*)"
)


class NoAnswer(Exception):
    """The command timed out or the link dropped. It may have run, and may be running still."""


class Reply(Struct, frozen=True):
    status: int  # 127 when the command does not exist
    stdout: str
    stderr: str


class Transport(ABC):
    @abstractmethod
    def run(self, argv: Sequence[str], *, stdin: str = "", timeout: float = 180) -> Reply:
        """Run a command to its end, without inherited scheduler variables. Raises `NoAnswer`."""

    @abstractmethod
    def write(self, path: str, text: str, *, executable: bool = False) -> None:
        """Create a file, and its folder. Raises `NoAnswer`."""

    def close(self) -> None:  # noqa: B027
        """Drop any connection."""


class LocalTransport(Transport):
    def run(self, argv: Sequence[str], *, stdin: str = "", timeout: float = 180) -> Reply:
        try:
            process = subprocess.Popen(
                argv,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                encoding="utf-8",
                errors="replace",
                env=clean_environment(),
                start_new_session=True,  # Ctrl-C must not cut a submission in half
            )
        except (FileNotFoundError, PermissionError) as error:
            return Reply(127, "", f"{argv[0]}: {error.strerror}")
        except OSError as error:
            raise NoAnswer(f"{argv[0]}: {error}") from None
        with process:
            try:
                stdout, stderr = process.communicate(stdin, timeout)
            except subprocess.TimeoutExpired as error:
                with contextlib.suppress(OSError):  # a child that lived on could yet submit
                    os.killpg(process.pid, signal.SIGKILL)
                raise NoAnswer(f"{argv[0]}: {error}") from None
        return Reply(process.returncode, stdout, stderr)

    def write(self, path: str, text: str, *, executable: bool = False) -> None:
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "w", encoding="utf-8") as file:
                file.write(text)
            if executable:
                os.chmod(path, os.stat(path).st_mode | 0o100)
        except OSError as error:
            raise NoAnswer(f"cannot write {path}: {error.strerror}") from None


def clean_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not is_inherited(name)}


def is_inherited(name: str) -> bool:
    return bool(_INHERITED.fullmatch(name))
