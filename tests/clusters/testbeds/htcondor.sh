#!/usr/bin/env bash
# A real HTCondor pool on loopback, for tests: sites SiteA, SiteB and SiteC, 4 cores each.
#
#   htcondor.sh install | up | down | env          (run as root on Debian)
#
# HTCondor takes no jobs from root, so the pool and its jobs belong to an ordinary user.
# After `eval "$(htcondor.sh env)"` the condor_* commands on PATH switch to that user, and
# `as-condor-user CMD...` runs anything else as that user. Submit from a directory it can
# write, such as one under $HTCONDOR_WORK. The queue and the history survive down and up;
# for an empty pool, delete the `pool` directory while it is down.
set -euo pipefail
umask 022

STATE="${TESTBED_DIR:-/var/tmp/testbed}/htcondor"
PORT="${HTCONDOR_PORT:-19618}"
POOL_USER=condortest
ROOT="$STATE/root" POOL="$STATE/pool" SITES=(SiteA SiteB SiteC)
export CONDOR_CONFIG="$STATE/condor_config"
source "$(dirname "$0")/debian13.sh"

# conda-forge and PyPI ship no HTCondor daemons and Debian 12 has no package, so this is Debian 13's.
install() {
    id "$POOL_USER" &>/dev/null || useradd --system --user-group --home-dir "$STATE/work" "$POOL_USER"
    # condor_ssh_to_job starts an sshd of its own.
    [[ -x /usr/sbin/sshd ]] || "$(dirname "$0")/ssh.sh" install
    [[ -e $STATE/installed ]] && return
    local file
    unpack_debian13 "$ROOT" condor
    mkdir -p "$STATE/bin"
    for file in "$ROOT"/usr/{bin,sbin,libexec/condor}/{condor,classad}_*; do
        is_binary "$file" || continue
        relink "$ROOT" "$ROOT/usr/lib:$ROOT/usr/lib/condor" "$file"
        [[ $file == */libexec/* ]] && continue
        printf '#!/bin/sh\nexec "%s" "%s" "$@"\n' "$STATE/bin/as-condor-user" "$file" >"$STATE/bin/${file##*/}"
    done
    cat >"$STATE/bin/as-condor-user" <<END
#!/bin/sh
[ "\$(id -u)" = 0 ] || exec "\$@"
export HOME="$STATE/work" USER=$POOL_USER LOGNAME=$POOL_USER
exec setpriv --reuid $POOL_USER --regid $POOL_USER --init-groups "\$@"
END
    chmod +x "$STATE"/bin/*
    touch "$STATE/installed"
}

write_config() {
    cat <<END
RELEASE_DIR = $ROOT/usr
LIBEXEC = $ROOT/usr/libexec/condor
SSH_TO_JOB_SSHD_CONFIG_TEMPLATE = $ROOT/usr/lib/condor/condor_ssh_to_job_sshd_config_template
LOCAL_DIR = $POOL
RUN = $POOL/lock
LOCK = $POOL/lock
LOCAL_DISK_LOCK_DIR = $POOL/lock
LOCAL_CONFIG_FILE =
LOCAL_CONFIG_DIR = $STATE/config.d
DAEMON_LIST = MASTER SHARED_PORT COLLECTOR NEGOTIATOR SCHEDD ${SITES[*]^^}
DC_DAEMON_LIST = + ${SITES[*]^^}

# Loopback only; nothing is looked up, fetched, mailed or reported.
NETWORK_INTERFACE = 127.0.0.1
BIND_ALL_INTERFACES = False
ENABLE_IPV6 = False
NO_DNS = True
DEFAULT_DOMAIN_NAME = test
NETWORK_HOSTNAME = submit.test
CONDOR_HOST = 127.0.0.1
COLLECTOR_HOST = 127.0.0.1:$PORT
SHARED_PORT_PORT = $PORT
CONDOR_DEVELOPERS = NONE
CONDOR_DEVELOPERS_COLLECTOR = NONE
ENABLE_URL_TRANSFERS = False
MAIL = /bin/true
SENDMAIL = /bin/true

# Clients use a token: FS fails between recent Python bindings and these daemons.
UID_DOMAIN = test
TRUST_DOMAIN = test
SEC_DEFAULT_AUTHENTICATION = REQUIRED
SEC_DEFAULT_AUTHENTICATION_METHODS = IDTOKENS, FS
SEC_PASSWORD_DIRECTORY = $POOL/keys
SEC_TOKEN_DIRECTORY = $POOL/tokens
SEC_TOKEN_SYSTEM_DIRECTORY = $POOL/tokens
TRUST_DOMAIN_CAFILE = $POOL/lock/ca.pem
TRUST_DOMAIN_CAKEY = $POOL/lock/ca.key
ALLOW_READ = *
ALLOW_WRITE = $POOL_USER@test
ALLOW_DAEMON = \$(ALLOW_WRITE)
ALLOW_NEGOTIATOR = \$(ALLOW_WRITE)
ALLOW_ADMINISTRATOR = \$(ALLOW_WRITE)

# Leave the host alone.
ENABLE_KERNEL_TUNING = False
BASE_CGROUP =
MOUNT_UNDER_SCRATCH =
DOCKER =
JAVA =
SINGULARITY =
STARTD_DETECT_GPUS =
RUNBENCHMARKS = False

# React in seconds, not minutes.
NEGOTIATOR_INTERVAL = 1
NEGOTIATOR_MIN_INTERVAL = 1
NEGOTIATOR_CYCLE_DELAY = 1
SCHEDD_INTERVAL = 2
SCHEDD_MIN_INTERVAL = 1
UPDATE_INTERVAL = 2
PERIODIC_EXPR_INTERVAL = 1
DAGMAN_USER_LOG_SCAN_INTERVAL = 1
MachineMaxVacateTime = 5
JOB_DEFAULT_LEASE_DURATION = 30

NUM_CPUS = 4
MEMORY = 8192
use FEATURE : PartitionableSlot
ENABLE_STARTD_DAEMON_AD = True
STARTD_ATTRS = GLIDEIN_ResourceName
END
    local site
    for site in "${SITES[@]}"; do  # A host name each, which starters inherit.
        cat <<END

$site = \$(STARTD)
${site}_ARGS = -local-name $site
${site}_ENVIRONMENT = "_CONDOR_NETWORK_HOSTNAME=${site,,}.test _CONDOR_STARTER_LOG=$POOL/log/StarterLog.$site"
$site.STARTD_LOG = $POOL/log/StartLog.$site
$site.STARTD_ADDRESS_FILE = $POOL/log/.startd_address.$site
$site.EXECUTE = $POOL/execute/$site
$site.GLIDEIN_ResourceName = "$site"
END
    done
    printf '%s.FILESYSTEM_DOMAIN = submit.test\n' SiteA SiteB  # These two claim to share one.
}

master_pid() {  # Fails unless the recorded pid is still this pool's master.
    local pid
    pid=$(cat "$POOL/master.pid" 2>/dev/null) &&
        [[ /proc/$pid/exe -ef $ROOT/usr/sbin/condor_master ]] && echo "$pid"
}

ready() {
    [[ $("$STATE/bin/condor_status" -af GLIDEIN_ResourceName | sort -u | wc -l) == "${#SITES[@]}" &&
        $("$STATE/bin/condor_status" -schedd -af Name) ]]
}

up() {
    install
    if ! master_pid >/dev/null; then
        mkdir -p "$STATE"/{work,config.d} "$POOL"/{log,spool,lock,keys,tokens} "${SITES[@]/#/$POOL/execute/}"
        usermod -d "$STATE/work" "$POOL_USER" >/dev/null # another checkout may have made the user
        write_config >"$CONDOR_CONFIG"
        [[ -s $POOL/keys/POOL ]] || (umask 077; head -c 48 /dev/urandom | base64 >"$POOL/keys/POOL")
        chown -R "$POOL_USER:" "$POOL" "$STATE/work"
        [[ -s $POOL/tokens/user ]] || "$STATE/bin/condor_token_create" -identity "$POOL_USER@test" -token user
        (cd "$POOL" && env -i PATH=/usr/bin:/bin CONDOR_CONFIG="$CONDOR_CONFIG" \
            setsid -f "$STATE/bin/condor_master" -f -pidfile "$POOL/master.pid" \
            </dev/null >"$POOL/log/master.out" 2>&1)
    fi
    local deadline=$((SECONDS + 90))
    until ready 2>/dev/null; do
        ((SECONDS < deadline)) || { echo "pool did not start; see $POOL/log" >&2; down; return 1; }
        sleep 0.3
    done
}

down() {
    local pid deadline=$((SECONDS + 90))
    pid=$(master_pid) || return 0
    kill -TERM "$pid"  # The master ends its daemons and their jobs, which rerun after the next up.
    while master_pid >/dev/null; do
        ((SECONDS < deadline)) || { echo "master $pid did not stop; see $POOL/log" >&2; return 1; }
        sleep 0.2
    done
}

print_env() {
    printf 'export %s=%q\n' CONDOR_CONFIG "$CONDOR_CONFIG" HTCONDOR_COLLECTOR "127.0.0.1:$PORT" \
        HTCONDOR_USER "$POOL_USER" HTCONDOR_WORK "$STATE/work"
    printf 'export PATH=%q:"$PATH"\n' "$STATE/bin"
}

case "${1:-}" in
    install | up | down) "$1" ;;
    env) print_env ;;
    *) echo "usage: $0 install|up|down|env" >&2; exit 2 ;;
esac
