user=tbuser
workers=6
packages=(drmaa)
export SGE_TESTBED_SLOTS=32

# up | crash NAME | limit JOBS (for each user; 0 lifts it)
as_root() {
    case $1 in
    limit)
        qconf -sconf | sed "1d; s/^max_u_jobs .*/max_u_jobs $2/" >"$TESTBED_DIR/global"
        qconf -Mconf "$TESTBED_DIR/global" ;;
    *) testbed gridengine "$@" ;;
    esac
}
