#!/bin/bash
# A real OAR 2.5 cluster on loopback, for tests. Debian 12, run as root.
#   oar.sh install | up | down | env
# Every `up` after a `down` starts an empty cluster and runs job 1 as a check.
# OAR refuses jobs from root: runuser -u "$TESTBED_OAR_USER" -- oarsub ...
# `oarsub -I` and `oarsub -r` listen on every interface while they wait: avoid them.
# Outside the state folder: /etc/oar/oar.conf (path compiled into OAR, so one
# cluster per machine), /run/sshd, and the accounts `oar` and `oartest`.
set -euo pipefail

D=$(realpath -m "${TESTBED_DIR:-/var/tmp/testbed}/oar")
NODES="127.0.0.11 127.0.0.12" CORES=4 JOB_USER=oartest
DB_PORT=16432 SERVER_PORT=16666 NODE_PORT=16667
CONF=/etc/oar/oar.conf STOCK=/usr/share/oar/oar-common/oar.conf MARK="# written by the OAR testbed"
PG=$(printf '%s\n' /usr/lib/postgresql/*/bin | sort -V | tail -1)

die() { echo "oar.sh: $*" >&2; exit 1; }
as() { setpriv --reuid "$1" --regid "$1" --init-groups "${@:2}"; }
listening() { [ -n "$(ss -Hltn "src $1")" ]; }
running() { pid=$(cat "$D/pid" 2>/dev/null) && grep -qzxF "$D" "/proc/$pid/cmdline" 2>/dev/null; }
await() { SECONDS=0; until "$@"; do ((SECONDS < 60)) || die "timed out on: $* (see $D/log)"; sleep 0.1; done; }
stopped() { ! running; }
checked() { [ "$(oarstat -s -j 1)" = "1: Terminated" ]; }

do_install() {
    id $JOB_USER &>/dev/null || useradd -M -s /bin/bash $JOB_USER
    local want=(oar-server oar-server-pgsql oar-user oar-user-pgsql oar-node libjson-perl iproute2 procps)
    [ -x "$PG/initdb" ] || want+=(postgresql)
    [ "$(dpkg-query -Wf '${db:Status-Status}\n' "${want[@]}" 2>&1 | sort -u)" != installed ] || return 0
    if [ ! -e /usr/sbin/policy-rc.d ]; then  # keep the packages from starting their own daemons
        printf '#!/bin/sh\nexit 101\n' | install /dev/stdin /usr/sbin/policy-rc.d
        trap 'rm /usr/sbin/policy-rc.d' EXIT
    fi
    apt-get update -q
    DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=900 install -qy --no-install-recommends "${want[@]}"
}

configure() {
    local password
    password=$(od -An -N16 -tx1 /dev/urandom | tr -d ' ')
    rm -rf "${D:?}"/{db,etc,log,run}
    install -d "$D" /run/sshd
    install -d -o oar "$D"/{etc,log,run}
    install -d -o postgres -m 700 "$D/db"
    usermod -d "$D/home" $JOB_USER >/dev/null
    usermod -p '*' oar  # still no password, but sshd turns a *locked* account away
    install -d -o $JOB_USER -g $JOB_USER "$D/home"
    as $JOB_USER touch "$D/home/.bashrc"  # every job sources it
    cd "$D"

    echo "$password" | install -o postgres -m 600 /dev/stdin etc/password
    as postgres "$PG/initdb" -D db -N -E UTF8 --locale=C --auth=scram-sha-256 --pwfile=etc/password >log/initdb.log

    # OAR launches jobs by ssh as user oar: one sshd per node.
    for key in host client; do as oar ssh-keygen -q -t ed25519 -N '' -f etc/$key; done
    echo "environment=\"OAR_KEY=1\" $(cat etc/client.pub)" >etc/authorized_keys
    echo "* $(cat etc/host.pub)" >etc/known_hosts
    cat >etc/ssh_config <<END
Port $NODE_PORT
IdentityFile $D/etc/client
UserKnownHostsFile $D/etc/known_hosts
KexAlgorithms curve25519-sha256
BatchMode yes
END
    cat >etc/sshd_config <<END
Port $NODE_PORT
HostKey $D/etc/host
AuthorizedKeysFile $D/etc/authorized_keys
AllowUsers oar
AuthenticationMethods publickey
PermitUserEnvironment yes
AcceptEnv OAR_CPUSET OAR_JOB_USER
DisableForwarding yes
MaxStartups 200
StrictModes no
PidFile none
END

    # The server has no setting for its listening address: run a copy bound to loopback.
    sed 's/new(LocalPort=>/new(LocalAddr=>"127.0.0.1", LocalPort=>/' /usr/lib/oar/Almighty >etc/Almighty
    grep -q 'LocalAddr=>"127.0.0.1"' etc/Almighty || die "cannot bind this version of Almighty to loopback"

    # The stock settings less the cgroup ones, then ours: the last value of a key wins.
    install -o oar -m 600 /dev/stdin $CONF <<END
$MARK
$(grep '^[A-Z]' $STOCK | grep -vE '^(JOB_RESOURCE_MANAGER|CPUSET_PATH)')
DB_PORT="$DB_PORT"
DB_BASE_PASSWD="$password"
DB_BASE_PASSWD_RO="$password"
SERVER_HOSTNAME="127.0.0.1"
SERVER_PORT="$SERVER_PORT"
OPENSSH_CMD="/usr/bin/ssh -F $D/etc/ssh_config -e none"
OAR_RUNTIME_DIRECTORY="$D/run"
LOG_FILE="$D/log/oar.log"
FINAUD_FREQUENCY="0"
SCHEDULER_MIN_TIME_BETWEEN_2_CALLS="0"
SCHEDULER_JOB_SECURITY_TIME="1"
END
}

load_database() {
    local sql=/usr/lib/oar/database
    PGPASSWORD=$(cat etc/password) "$PG/psql" -Xq -v ON_ERROR_STOP=1 -h 127.0.0.1 -p $DB_PORT -U postgres <<END
CREATE USER oar PASSWORD '$(cat etc/password)';
CREATE USER oar_ro PASSWORD '$(cat etc/password)';
CREATE DATABASE oar OWNER oar;
\c oar oar
\i $sql/pg_structure.sql
\i $sql/default_data.sql
\i $sql/pg_default_admission_rules.sql
ALTER TABLE resources ADD host varchar(255), ADD cpu integer, ADD core integer;
INSERT INTO resources (network_address, state_num)
    SELECT node, 1 FROM unnest(string_to_array('$NODES', ' ')) node, generate_series(1, $CORES) ORDER BY node;
UPDATE resources SET host = network_address, cpu = (resource_id - 1) / $CORES + 1, core = resource_id;
GRANT SELECT ON ALL TABLES IN SCHEMA public TO oar_ro;
END
}

# Process 1 of a PID namespace of its own: when it ends, so does every daemon and job.
serve() {
    cd "$D"
    hostname localhost  # the name that nodes call back when a job ends
    as postgres "$PG/postgres" -D db -h 127.0.0.1 -p $DB_PORT -k '' -F -c dynamic_shared_memory_type=sysv &
    for node in $NODES; do
        unshare --uts sh -c "hostname $node; exec /usr/sbin/sshd -De -f '$D/etc/sshd_config' -o ListenAddress=$node" &
    done
    await "$PG/pg_isready" -q -h 127.0.0.1 -p $DB_PORT
    load_database
    as oar env HOME=/var/lib/oar OARDIR=/usr/lib/oar OARCONFFILE=$CONF OARUSER=oar OARDO_USER=oar \
        PATH="$PATH:/usr/lib/oar/oardodo" perl etc/Almighty &
    wait -n  # one daemon dying takes the rest along, so that `up` starts afresh
}

do_up() {
    running && return
    [ -x /usr/lib/oar/Almighty ] || die "run install first"
    grep -qxF "$MARK" $CONF || cmp -s $CONF $STOCK || die "$CONF was edited by hand: not overwriting it"
    for port in $DB_PORT $SERVER_PORT $NODE_PORT; do ! listening ":$port" || die "port $port is taken"; done
    (configure)
    env -i PATH=/usr/sbin:/usr/bin TESTBED_DIR="${D%/*}" setsid unshare --pid --ipc --uts --mount-proc --kill-child \
        bash "$(realpath "$0")" serve "$D" </dev/null >"$D/log/daemons.log" 2>&1 &
    echo $! >"$D/pid"
    await listening "127.0.0.1:$SERVER_PORT"
    for node in $NODES; do await listening "$node:$NODE_PORT"; done
    cd "$D/home"
    as $JOB_USER oarsub -n testbed-check -O /dev/null -E /dev/null true >/dev/null
    await checked
}

do_down() {
    running || return 0
    kill -KILL "$(pgrep -P "$pid")"
    await stopped
    rm "$D/pid"
}

do_env() {
    printf 'export %s=%q\n' TESTBED_OAR_USER $JOB_USER TESTBED_OAR_WORKDIR "$D/home" \
        TESTBED_OAR_NODES "$NODES" TESTBED_OAR_CORES $CORES
}

umask 022
case ${1:-} in
    install | up | down) [ $UID = 0 ] || die "run as root"; "do_$1" ;;
    env) do_env ;;
    serve) [ $$ = 1 ] || die "serve is internal"; serve ;;
    *) die "usage: oar.sh install | up | down | env" ;;
esac
