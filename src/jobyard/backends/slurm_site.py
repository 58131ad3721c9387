"""Read a Slurm cluster's partitions, and the limits that it sets for this user."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Final

from msgspec import Struct

from jobyard.backends.slurm_listing import gpus_in, read_rows
from jobyard.backends.slurm_submit import SlurmOptions, given_value
from jobyard.model.errors import JobyardError
from jobyard.model.partition import Partition
from jobyard.model.resources import Resources
from jobyard.model.slurm_time import parse_slurm_time
from jobyard.model.units import parse_size

NODE_FIELDS: Final = ("PartitionName", "Nodes", "CPUs", "Memory", "Gres", "Features")
_SIZE_LIMITS: Final = ("MaxTRES", "MaxTRESPerNode", "GrpTRES")
_LIMITS: Final = ("MaxWall", "MaxSubmit", "GrpSubmit", "MaxJobs", "GrpJobs", *_SIZE_LIMITS)
ACCOUNT_FIELDS: Final = ("DefaultAccount", "Account", "Partition", "DefaultQOS", "QOS", *_LIMITS)
QOS_FIELDS: Final = ("Name", "Flags", "Preempt", "MaxTRESPU", "MaxJobsPA", "MinTRES", *_LIMITS)
# Prints the user's name, groups and defaults for sbatch.
USER_SCRIPT: Final = 'echo "Name = $(id -un)"; echo "Groups = $(id -Gn)"; env | grep ^SBATCH_; :'
_OPEN: Final = {"State": "UP", "Hidden": "NO", "RootOnly": "NO", "ReqResv": "NO"}
_MEMORY_DEFAULTS: Final = ("DefMemPerCPU", "DefMemPerNode")

Row = Mapping[str, str]


def read_settings(text: str) -> Row:
    """Parse lines of `Name = value`."""
    return dict(re.findall(r"^(\w+) *= *(.*?) *$", text, re.MULTILINE))


def read_partitions(text: str) -> list[Row]:
    """Parse `scontrol --oneliner show partition`. `JobDefaults` is taken apart too."""
    lines = re.findall(r"^PartitionName=.*", text, re.MULTILINE)
    pairs = r"(?!JobDefaults=)\b(\w+)=(\S*?)(?= |$|,Def)"
    return [dict(re.findall(pairs, line)) for line in lines]


def read_table(text: str, fields: tuple[str, ...]) -> list[Row]:
    return [dict(zip(fields, row, strict=True)) for row in read_rows(text, len(fields))]


class SlurmSite(Struct, frozen=True):
    """What Slurm's commands have printed. A table that could not be had is empty."""

    config: Row = {}
    user: Row = {}
    partition_rows: list[Row] = []
    nodes: list[Row] = []
    associations: list[Row] = []
    qos: dict[str, Row] = {}

    def partitions(self, options: SlurmOptions) -> list[Partition]:
        """List those that the options name; or else the default, and then the least costly."""
        named = self._given(options, "partition", "p")
        may_choose = not named and not (
            self._given(options, "reservation") or given_value(options, "nodelist", "w")
        )
        found: list[Partition] = []
        for row in self.partition_rows:
            name = row["PartitionName"]
            is_implied = name in named.split(",") if named else row.get("Default") == "YES"
            if is_implied or (may_choose and self._is_open(row, options)):
                found += filter(None, [self._partition(row, options, is_implied=is_implied)])
        return sorted(found, key=_cost)

    def open_accounts(self) -> list[str]:
        """Name the accounts under which the user may submit."""
        return sorted(
            {
                row["Account"]
                for row in self.associations
                if _most_jobs([self.qos.get(self._qos_name(row, SlurmOptions()), {}), row])
            }
        )

    def account(self, options: SlurmOptions) -> str:
        default = self.associations[0]["DefaultAccount"] if self.associations else ""
        return self._given(options, "account", "A").lower() or default

    def _partition(self, row: Row, options: SlurmOptions, *, is_implied: bool) -> Partition | None:
        """Describe a partition, unless it has no nodes or too little time for these options."""
        limits = self._limits(row, options)
        most_time = _seconds(_first(limits, "MaxWall")) or math.inf
        if not any("PartitionTimeLimit" in one.get("Flags", "") for one in limits):
            most_time = min(most_time, _seconds(row.get("MaxTime", "")) or math.inf)
        # What `extra` sets overrides every job's resources.
        set_time = _seconds(given_value(options, "time", "t"))
        set_memory = _bytes(given_value(options, "mem"))
        nodes = tuple(self._nodes(row, options, limits, set_memory))
        if set_time > most_time or not nodes:
            return None
        usual = self.user.get("SBATCH_TIMELIMIT") or row.get("DefaultTime", "")
        default_time = set_time or _seconds(usual) or most_time
        defaults = row if any(_bytes(row.get(key, "")) for key in _MEMORY_DEFAULTS) else self.config
        core_memory, job_memory = (_bytes(defaults.get(key, "")) for key in _MEMORY_DEFAULTS)
        gpu_memory = _bytes(row.get("DefMemPerGPU") or self._job_default("DefMemPerGPU"))
        if (set_core_memory := _bytes(given_value(options, "mem-per-cpu"))) or set_memory:
            job_memory, core_memory, gpu_memory = set_memory, set_core_memory, 0
        return Partition(
            name=row["PartitionName"],
            nodes=nodes,
            most_nodes=min(_number(row.get("MaxNodes", "")), _most(limits, "node")),
            most_time=set_time or most_time,
            most_jobs=_most_jobs(limits),
            serial_limits=frozenset(self._serial_limits(limits)),
            most_core_memory=_bytes(row.get("MaxMemPerCPU") or self.config.get("MaxMemPerCPU", "")),
            default_time=default_time if default_time < math.inf else 0.0,
            job_memory=job_memory,
            core_memory=core_memory,
            gpu_memory=gpu_memory,
            has_whole_nodes=row.get("OverSubscribe") == "EXCLUSIVE"
            or self.config.get("SelectType") == "select/linear"
            or "--exclusive" in options.extra,
            is_implied=is_implied,
            is_preemptible=self._is_preemptible(row),
            is_for_gpus=all(gpus_in(node["Gres"]) for node in self._nodes_in(row)),
        )

    def _nodes(
        self, row: Row, options: SlurmOptions, limits: list[Row], set_memory: int
    ) -> Iterator[Resources]:
        """List the sizes of a partition's nodes, less what one job may not have of them."""
        most_cores = min(_number(row.get("MaxCPUsPerNode", "")), _most(limits, "cpu"))
        cap = _bytes(row.get("MaxMemPerNode", "")) or _bytes(self.config.get("MaxMemPerNode", ""))
        most_memory = min(cap or math.inf, _most(limits, "mem"))
        constraint = self._given(options, "constraint", "C")
        is_simple = re.fullmatch(r"[\w.&,-]+", constraint)  # Slurm alone reads the others
        features = set(re.split("[&,]", constraint)) if is_simple else set()
        for node in self._nodes_in(row):
            memory = min(_bytes(node["Memory"]), most_memory)
            if set_memory <= memory and features.issubset(node["Features"].split(",")):
                cores = min(_number(node["CPUs"]), most_cores)
                gpus = min(gpus_in(node["Gres"], options.gpu_type), _most(limits, "gres/gpu"))
                size = int(cores), set_memory or int(memory), int(gpus)
                yield Resources(*size, nodes=int(node["Nodes"]))

    def _nodes_in(self, row: Row) -> list[Row]:
        here = (node for node in self.nodes if node["PartitionName"] == row["PartitionName"])
        return [node for node in here if (node["Nodes"] + node["CPUs"]).isdecimal()]

    def _is_open(self, row: Row, options: SlurmOptions) -> bool:
        """Whether a partition surely takes this user's jobs, however small."""
        name, limits = row["PartitionName"], self._limits(row, options)
        association = self._association(name, options)
        admits = partial(_admits, row)
        return (
            all(row.get(key, value) == value for key, value in _OPEN.items())
            and bool(association or not self.associations)
            and admits("Groups", self.user.get("Groups", "").split())
            and admits("Accounts", [self.account(options)])
            and admits("Qos", [self._qos_name(association, options)])
            and row.get("MinNodes", "0") in ("0", "1")
            and not _first(limits, "MinTRES")
            and _most_jobs(limits) > 0
        )

    def _is_preemptible(self, row: Row) -> bool:
        if re.search("preempt|scaveng|requeue|killable", row["PartitionName"], re.IGNORECASE):
            return True  # a site's own plugin may see to it
        if self.config.get("PreemptType") == "preempt/qos":
            victims = {name for one in self.qos.values() for name in one["Preempt"].split(",")}
            return row.get("QoS") in victims or victims >= {*row.get("AllowQos", "ALL").split(",")}
        tiers = [_number(one.get("PriorityTier", "1")) for one in (row, *self.partition_rows)]
        return row.get("PreemptMode", "OFF") not in ("OFF", "GANG") and tiers[0] < max(tiers)

    def _limits(self, row: Row, options: SlurmOptions) -> list[Row]:
        """List what limits a job in a partition. Of each limit, the first that is set counts."""
        if "limits" not in self.config.get("AccountingStorageEnforce", ""):
            return []
        association = self._association(row["PartitionName"], options)
        partitions_qos = self.qos.get(row.get("QoS", ""), {})
        own_qos = self.qos.get(self._qos_name(association, options), {})
        if "OverPartQOS" in own_qos.get("Flags", ""):
            return [own_qos, partitions_qos, association]
        return [partitions_qos, own_qos, association]

    def _serial_limits(self, limits: list[Row]) -> Iterator[str]:
        """Name the QOS and the association whose limits let no two jobs run at once."""
        for key in "MaxJobs", "MaxJobsPA", "GrpJobs":
            row = next((one for one in limits if one.get(key)), {})
            if _number(row.get(key, "")) <= 1:
                owner = row.get("Name") or f"{row['Account']}/{row['Partition']}"
                yield f"{self.config.get('ClusterName')}/{owner}"

    def _association(self, partition: str, options: SlurmOptions) -> Row:
        account = self.account(options)
        own = {row["Partition"]: row for row in self.associations if row["Account"] == account}
        return own.get(partition) or own.get("", {})

    def _qos_name(self, association: Row, options: SlurmOptions) -> str:
        allowed = association.get("QOS", "")
        default = association.get("DefaultQOS") or ("" if "," in allowed else allowed)
        return self._given(options, "qos", "q").lower() or default or "normal"

    def _given(self, options: SlurmOptions, name: str, letter: str = "") -> str:
        """The value that sbatch would use: from `extra`, the site, or the user's variables."""
        value = given_value(options, name, letter) or getattr(options, name)
        return value or self.user.get(f"SBATCH_{name.upper()}", "")

    def _job_default(self, name: str) -> str:
        match = re.search(rf"{name}=(\d+)", self.config.get("JobDefaults", ""))
        return match[1] if match else ""


def _cost(partition: Partition) -> tuple[bool, bool, float, int]:
    memory = max(node.memory for node in partition.nodes)
    return not partition.is_implied, partition.has_whole_nodes, partition.most_time, memory


def _admits(row: Row, kind: str, names: Iterable[str]) -> bool:
    allowed, denied = row.get(f"Allow{kind}", "ALL").split(","), row.get(f"Deny{kind}", "")
    names = set(names)
    return bool({"ALL", *names}.intersection(allowed)) and names.isdisjoint(denied.split(","))


def _first(limits: Iterable[Row], key: str) -> str:
    return next(filter(None, (one.get(key) for one in limits)), "")


def _most_jobs(limits: list[Row]) -> float:
    return min(_number(_first(limits, key)) for key in ("MaxSubmit", "GrpSubmit"))


def _most(limits: list[Row], resource: str) -> float:
    """The most of a resource, by Slurm's name for it, that a single job could have."""
    amounts = [math.inf]
    for key in *_SIZE_LIMITS, "MaxTRESPU":
        text = ",".join(one.get(key, "") for one in limits)
        if match := re.search(rf"(?:^|,){resource}=([^,]+)", text):
            amounts.append(_bytes(match[1]) if resource == "mem" else _number(match[1]))
    return min(amounts)


def _number(text: str) -> float:
    return int(text) if text.isdecimal() else math.inf


def _bytes(text: str) -> int:
    with contextlib.suppress(JobyardError):  # as for UNLIMITED
        return parse_size(f"{text}M" if text.isdecimal() else text.removesuffix("B"))
    return 0


def _seconds(text: str) -> float:
    with contextlib.suppress(JobyardError):  # as for NONE
        return parse_slurm_time(text) or 0.0
    return 0.0
