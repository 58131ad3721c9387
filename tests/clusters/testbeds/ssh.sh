#!/bin/bash
# OpenSSH servers on loopback, for tests. Debian 12, run as root.
#   ssh.sh install | up | down | env
# Connect with: ssh -F "$TESTBED_SSH_CONFIG" ALIAS
#   tb-plain     quiet; sees the same files as the caller
#   tb-noisy     login banner, rc-file chatter on stdout, MaxSessions 2, no SFTP
#   tb-isolated  bash as sh; its own empty home, /tmp, /var/tmp, /home, /root and /srv;
#                to hide more folders, list them in TESTBED_SSH_HIDE (a:b) at `up`
#                and to leave some visible, in TESTBED_SSH_KEEP
#   tb-jumped    reached by ProxyJump through tb-plain; refuses direct logins; runs tcsh
# TESTBED_SSH_LOGIN names the account, which also owns the key. The servers give it a home
# of their own. TESTBED_SSH_SETENV ("A=1 B=2") is added to the environment of every login.
# `down` also ends whatever was started through these servers, detached or not.
# Outside the state folder: /run/sshd and the account `sshtest`.
set -euo pipefail

D=$(realpath -m "${TESTBED_DIR:-/var/tmp/testbed}/ssh")
PORT=16022 LOGIN=${TESTBED_SSH_LOGIN:-sshtest} CLIENT=127.0.0.20
declare -A HOSTS=([tb-plain]=127.0.0.21 [tb-noisy]=127.0.0.22 [tb-isolated]=127.0.0.23 [tb-jumped]=127.0.0.24)

die() { echo "ssh.sh: $*" >&2; exit 1; }
listening() { [ -n "$(ss -Hltn "src $1")" ]; }
running() { pid=$(cat "$D/pid" 2>/dev/null) && grep -qzxF "$D" "/proc/$pid/cmdline" 2>/dev/null; }
await() { for _ in $(seq 300); do "$@" && return; sleep 0.1; done; die "timed out on: $* (see $D/sshd.log)"; }
stopped() { ! running; }

do_install() {
    local want=(openssh-server openssh-client iproute2 procps tcsh)
    id "$LOGIN" &>/dev/null || useradd -M -s /bin/bash "$LOGIN"
    [ "$(dpkg-query -Wf '${db:Status-Status}\n' "${want[@]}" 2>&1 | sort -u)" != installed ] || return 0
    if [ ! -e /usr/sbin/policy-rc.d ]; then  # keep the package from starting its own daemon
        printf '#!/bin/sh\nexit 101\n' | install /dev/stdin /usr/sbin/policy-rc.d
        trap 'rm /usr/sbin/policy-rc.d' EXIT
    fi
    apt-get update -q
    DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=900 install -qy --no-install-recommends "${want[@]}"
}

configure() {
    install -d "$D/etc" "$D/private" /run/sshd
    install -d -o $LOGIN -g $LOGIN "$D/home"
    cd "$D"
    install -o $LOGIN /dev/stdin home/.bashrc <<'END'
[ -z "${TESTBED_NOISY:-}" ] || { echo "Loading modules..."; printf 'quota: {ok}'; echo "warning: rc file" >&2; }
END
    for key in etc/host id; do [ -e $key ] || ssh-keygen -q -t ed25519 -N '' -f $key; done
    chown "$LOGIN" id
    cp id.pub etc/authorized_keys
    echo "Authorised users only." >etc/banner
    rm -f ssh_config known_hosts
    for host in "${!HOSTS[@]}"; do
        echo "[${HOSTS[$host]}]:$PORT $(cat etc/host.pub)" >>known_hosts
        printf 'Host %s\n    HostName %s\n' "$host" "${HOSTS[$host]}" >>ssh_config
        cat >"etc/$host" <<END
ListenAddress ${HOSTS[$host]}:$PORT
HostKey $D/etc/host
AuthorizedKeysFile $D/etc/authorized_keys
AuthenticationMethods publickey
# The default exchange costs several times the CPU.
KexAlgorithms curve25519-sha256
AllowUsers $LOGIN
# The second is the dashboard of test_ssh_pages.py.
PermitOpen ${HOSTS[tb-jumped]}:$PORT 127.0.0.1:8470
PermitListen none
StrictModes no
PidFile none
END
        [ "$host" = tb-noisy ] || echo "Subsystem sftp internal-sftp" >>"etc/$host"
        [ "$host" = tb-noisy ] && noisy=1 || noisy=
        echo "SetEnv TESTBED_NOISY=$noisy ${TESTBED_SSH_SETENV:-}" >>"etc/$host"
        [ "$host" = tb-jumped ] && shell=/usr/bin/tcsh || shell=/bin/bash
        awk -F: -v OFS=: -v login="$LOGIN" -v home="$D/home" -v shell=$shell \
            '$1 == login { $6 = home; $7 = shell } 1' /etc/passwd >"etc/$host.passwd"
    done
    printf '%s\n' "Banner $D/etc/banner" "MaxSessions 2" >>etc/tb-noisy
    echo "DenyUsers *@$CLIENT" >>etc/tb-jumped
    cat >>ssh_config <<END
Host tb-jumped
    ProxyJump tb-plain
# A mistyped alias fails here instead of going to the network.
Host * $(printf '!%s ' "${!HOSTS[@]}")
    ProxyCommand false
Host *
    Port $PORT
    User $LOGIN
    BindAddress $CLIENT
    IdentityFile $D/id
    IdentitiesOnly yes
    IdentityAgent none
    UserKnownHostsFile $D/known_hosts
    StrictHostKeyChecking yes
    BatchMode yes
END
}

# One server, in mount and hostname namespaces of its own.
serve_host() {
    hostname "$1"
    # A copy of all /etc: a mount on passwd alone would vanish at the next useradd.
    mount -t tmpfs -o mode=755 tmpfs "$D/private"
    cp -a /etc/. "$D/private" || true  # the lock files of a useradd may vanish meanwhile
    cp "$D/etc/$1.passwd" "$D/private/passwd"
    sed -i "s/^$LOGIN:[^:]*/$LOGIN:*/" "$D/private/shadow"  # sshd turns a locked account away
    mount --bind "$D/private" /etc
    if [ "$1" = tb-isolated ]; then
        mount --bind /bin/bash "$(realpath /bin/sh)"  # as on Red Hat
        cd "$D/etc"  # stays readable as "." once it is covered
        IFS=: read -ra keep <<<"$TESTBED_SSH_KEEP"
        for dir in "${keep[@]}"; do exec {fd}<"$dir"; kept+=("$fd"); done
        IFS=: read -ra hide <<<"$D:/tmp:/var/tmp:/home:/root:/srv:$TESTBED_SSH_HIDE"
        for dir in "${hide[@]}"; do [ ! -d "$dir" ] || mount -t tmpfs tmpfs "$dir"; done
        for i in "${!keep[@]}"; do
            mkdir -p "${keep[i]}"
            mount --no-canonicalize --bind "/proc/self/fd/${kept[i]}" "${keep[i]}"
        done
        install -d "$D" && cp -a . "$D/etc"
        install -d -o $LOGIN -g $LOGIN "$D/home"
    fi
    exec /usr/sbin/sshd -De -f "$D/etc/$1"
}

# Process 1 of a PID namespace of its own: when it ends, so does everything below it.
serve() {
    export D LOGIN
    export -f serve_host
    for host in "${!HOSTS[@]}"; do unshare --mount --uts bash -ec "serve_host $host" & done
    wait
}

do_up() {
    running && return
    [ -x /usr/sbin/sshd ] || die "run install first"
    ! listening ":$PORT" || die "port $PORT is taken"
    (configure)
    env -i PATH=/usr/sbin:/usr/bin TESTBED_DIR="${D%/*}" TESTBED_SSH_HIDE="${TESTBED_SSH_HIDE:-}" \
        TESTBED_SSH_KEEP="${TESTBED_SSH_KEEP:-}" TESTBED_SSH_LOGIN="$LOGIN" \
        setsid unshare --pid --mount-proc --kill-child bash "$(realpath "$0")" serve "$D" </dev/null >"$D/sshd.log" 2>&1 &
    echo $! >"$D/pid"
    for address in "${HOSTS[@]}"; do await listening "$address:$PORT"; done
}

do_down() {
    running || return 0
    kill -KILL "$(pgrep -P "$pid")"
    await stopped
    rm "$D/pid"
}

do_env() {
    printf 'export %s=%q\n' TESTBED_SSH_CONFIG "$D/ssh_config" TESTBED_SSH_USER $LOGIN \
        TESTBED_SSH_HOME "$D/home" TESTBED_SSH_HOSTS "${!HOSTS[*]}"
}

umask 022
case ${1:-} in
    install | up | down) [ $UID = 0 ] || die "run as root"; "do_$1" ;;
    env) do_env ;;
    serve) [ $$ = 1 ] || die "serve is internal"; serve ;;
    *) die "usage: ssh.sh install | up | down | env" ;;
esac
