"""The names of sbatch's options, and what becomes of each."""

from __future__ import annotations

from typing import Final

SHORT: Final = {
    "A": "account",
    "a": "array",
    "B": "extra-node-info",
    "b": "begin",
    "C": "constraint",
    "c": "cpus-per-task",
    "D": "chdir",
    "d": "dependency",
    "e": "error",
    "F": "nodefile",
    "G": "gpus",
    "H": "hold",
    "i": "input",
    "J": "job-name",
    "k": "no-kill",
    "L": "licenses",
    "M": "clusters",
    "m": "distribution",
    "N": "nodes",
    "n": "ntasks",
    "O": "overcommit",
    "o": "output",
    "p": "partition",
    "Q": "quiet",
    "q": "qos",
    "S": "core-spec",
    "s": "oversubscribe",
    "t": "time",
    "v": "verbose",
    "W": "wait",
    "w": "nodelist",
    "x": "exclude",
}
SITE_OPTIONS: Final = ("partition", "account", "qos", "constraint", "reservation")
STREAMS: Final = ("input", "output", "error")
MEMORY: Final = ("mem", "mem-per-cpu", "mem-per-gpu")
SHAPE: Final = (
    *("nodes", "ntasks", "ntasks-per-node", "cpus-per-task", "cpus-per-gpu", *MEMORY),
    *("gres", "gpus", "gpus-per-node", "gpus-per-task"),
)
# These apply to the script, which runs once, on the first component.
OF_THE_SCRIPT: Final = (
    *(*STREAMS, "array", "chdir", "export", "hold", "job-name", "no-requeue", "open-mode"),
    *("requeue", "signal"),
)
OF_SBATCH_ITSELF: Final = ("ignore-pbs", "parsable", "quiet", "verbose", "wait")
# These say where and on whose terms a job runs, and so cannot change its result.
PLACEMENT: Final = (
    *(*SITE_OPTIONS, "acctg-freq", "batch", "cluster-constraint", "comment", "contiguous"),
    *("core-spec", "cores-per-socket", "cpu-freq", "delay-boot", "distribution", "exclude"),
    *("exclusive", "extra", "extra-node-info", "get-user-env", "gpu-bind", "gpu-freq"),
    *("gres-flags", "hint", "kill-on-invalid-dep", "licenses", "mail-type", "mail-user"),
    *("mcs-label", "mem-bind", "mincpus", "network", "nice", "no-kill", "nodefile", "nodelist"),
    *("ntasks-per-core", "ntasks-per-socket", "oom-kill-step", "overcommit", "oversubscribe"),
    *("power", "prefer", "priority", "profile", "propagate", "reboot", "resv-ports", "segment"),
    *("sockets-per-node", "spread-job", "stepmgr", "switches", "thread-spec", "threads-per-core"),
    *("time-min", "tmp", "tres-bind", "use-min-nodes", "wait-all-nodes", "wckey"),
)
# Of those above, these can still show in a script's tasks, variables, limits or log.
SEEN_BY_SCRIPT: Final = (
    *("distribution", "get-user-env", "ntasks-per-core", "ntasks-per-socket", "open-mode"),
    "propagate",
)
TIMING: Final = ("begin", "deadline", "dependency")
# Only Slurm can carry these out. The same goes for any that is not named here, such as a plugin's.
NEED_SLURM: Final = (
    *(*TIMING, "bb", "bbf", "container", "container-id", "container-image", "container-mounts"),
    *("container-workdir", "gpus-per-socket", "ntasks-per-gpu", "tres-per-task"),
)
REFUSED: Final = {  # with the remedy
    "clusters": "Leave it out, and name that cluster with --on slurm -o cluster=NAME.",
    "export-file": "Set the variables before `jobyard run`, or use --export.",
    "gid": "Leave it out, and run Jobyard in that group.",
    "test-only": "Leave it out. `jobyard run --dry-run` shows what would run.",
    "uid": "Leave it out, and run Jobyard as that user.",
    "wrap": "Put the command in the script.",
}
KNOWN: Final = frozenset(
    (*SHAPE, *OF_THE_SCRIPT, *OF_SBATCH_ITSELF, *PLACEMENT, *NEED_SLURM, *REFUSED, "time")
)
# These take a value only after `=`, if at all.
SWITCHES: Final = (
    *(*OF_SBATCH_ITSELF, "contiguous", "exclusive", "get-user-env", "hold", "nice", "no-kill"),
    *("no-requeue", "oom-kill-step", "overcommit", "oversubscribe", "propagate", "reboot"),
    *("requeue", "resv-ports", "spread-job", "stepmgr", "test-only", "use-min-nodes"),
)
# The variables that override a directive.
VARIABLES: Final = {
    "SBATCH_" + name.upper().replace("-", "_"): name
    for name in (
        *(*SITE_OPTIONS, "clusters", "container", "cpus-per-gpu", "export", "gpus", "gres"),
        *("gpus-per-node", "gpus-per-task", "job-name", "mem-per-cpu", "mem-per-gpu"),
        *("no-requeue", "open-mode", "requeue", "signal", "wckey"),
    )
} | {"SBATCH_MEM_PER_NODE": "mem", "SBATCH_TIMELIMIT": "time"}
# One of these would turn every script of a run into another job.
REFUSED_VARIABLES: Final = {"SBATCH_ARRAY_INX": "array"} | {
    f"SBATCH_{name.upper()}": name for name in STREAMS
}
_ALIASES: Final = {"workdir": "chdir", "tasks-per-node": "ntasks-per-node", "cluster": "clusters"}


def full_name(name: str) -> str:
    """The option's long name. sbatch takes any start of a name that fits only one."""
    name = _ALIASES.get(name, name)
    matches = [known for known in KNOWN if known.startswith(name)]
    return matches[0] if len(matches) == 1 and len(name) > 2 else name
