#!/bin/bash
# A strict computing centre: the cluster of slurm.sh, under Debian 13's Slurm. Needs root, and the
# memory controller of cgroup v1.
#
#   strict.sh install | up | down | env | crash NAME
#
#   Partition   Nodes   Time limit
#   short       n1 n2   20 minutes    the default; a job that states no time gets 10
#   long        n1 n2   7 days
#   whole       n3      14 days       a job gets, and pays for, all 32 cores
#   gpu         n4      30 days       4 GPUs
#   scavenger   n1 n2   none          its jobs are preempted
#   staff       n1 n2   none          closed to tbuser's accounts
#
# tbuser's default account may submit nothing. `lab` may have 10 jobs queued or running, `tiny` 2,
# and `large` any number; `serial` runs one at a time. A job gets 512 MB a core unless it asks, and
# the kernel holds it to that.
set -euo pipefail
umask 022
HERE=$(dirname "$(realpath "$0")")
ETC=$(realpath -m "${TESTBED_DIR:-/var/tmp/testbed}/slurm/etc")
ROOT=${STRICT_TESTBED_RELEASE:-${ETC%/slurm/etc}/debian13}
PLUGINS=$ROOT/usr/lib/$(uname -m)-linux-gnu/slurm-wlm
PORT=${SLURM_TESTBED_PORT:-16800}
export SLURM_TESTBED_NODES=4 SLURM_TESTBED_PROGRAMS=$ROOT/slurm SLURM_TESTBED_SITE=$ETC/site.conf
export SLURM_CONF=$ETC/slurm.conf
source "$HERE/debian13.sh"

install() {
    "$HERE/slurm.sh" install # for MUNGE, MariaDB and the user
    [[ ! -e $ROOT/installed ]] || return 0
    unpack_debian13 "$ROOT" slurmctld slurmd slurmdbd slurm-client
    mkdir "$ROOT/slurm"
    local name file
    for name in s{acct,acctmgr,alloc,batch,cancel,control,info,queue,run,stat} slurm{ctld,d,dbd,stepd}; do
        for file in "$ROOT"/usr/{bin,sbin}/"$name"{,-wlm}; do
            [[ ! -L $file ]] && is_binary "$file" || continue
            relink "$ROOT" "$PLUGINS" "$file"
            ln -s "$file" "$ROOT/slurm/$name"
        done
    done
    touch "$ROOT/installed"
}

node() { echo "NodeName=n$1 NodeAddr=127.0.0.1 Port=$((PORT + 10 + $1)) ${*:2}"; }

up() {
    mkdir -p "$ETC"
    printf 'NodeName=n4 Name=gpu File=/dev/%s\n' null zero full random >"$ETC/gres.conf"
    printf '%s\n' CgroupPlugin=cgroup/v1 Constrain{RAM,Swap}Space=yes >"$ETC/cgroup.conf"
    echo "PluginDir=$PLUGINS" >"$ETC/plugins.conf"
    cat >"$SLURM_TESTBED_SITE" <<END
TaskPlugin=task/cgroup
DefMemPerCPU=512
GresTypes=gpu
AccountingStorageEnforce=associations,limits,qos
EnforcePartLimits=ALL
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
SchedulerParameters=batch_sched_delay=0,bf_interval=2,sched_interval=2
$(node 1 CPUs=16 RealMemory=32768)
$(node 2 CPUs=16 RealMemory=32768)
$(node 3 CPUs=32 RealMemory=65536)
$(node 4 CPUs=16 RealMemory=32768 Gres=gpu:4)
PartitionName=DEFAULT PriorityTier=2 PreemptMode=OFF
PartitionName=short Nodes=n1,n2 MaxTime=20 DefaultTime=10 Default=YES
PartitionName=long Nodes=n1,n2 MaxTime=7-0
PartitionName=whole Nodes=n3 MaxTime=14-0 OverSubscribe=EXCLUSIVE
PartitionName=gpu Nodes=n4 MaxTime=30-0
PartitionName=scavenger Nodes=n1,n2 PriorityTier=1 PreemptMode=CANCEL
PartitionName=staff Nodes=n1,n2 AllowAccounts=staff
END
    "$HERE/slurm.sh" up
    PATH=$ROOT/slurm:$PATH
    [[ -z $(sacctmgr -n list user tbuser) ]] || return 0
    {
        sacctmgr -i add account unfunded,lab,tiny,large,serial,staff
        sacctmgr -i add user tbuser Account=unfunded DefaultAccount=unfunded MaxSubmitJobs=0
        sacctmgr -i add user tbuser Account=lab MaxSubmitJobs=10
        sacctmgr -i add user tbuser Account=tiny MaxSubmitJobs=2
        sacctmgr -i add user tbuser Account=large
        sacctmgr -i add user tbuser Account=serial MaxJobs=1
    } >/dev/null
}

case ${1:-} in
install | up) "$1" ;;
env)
    "$HERE/slurm.sh" env
    printf 'export SLURM_TESTBED_ACCOUNT=large PATH=%q:"$PATH"\n' "$ROOT/slurm" ;;
*) exec "$HERE/slurm.sh" "$@" ;;
esac
