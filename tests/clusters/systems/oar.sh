user=oartest
workers=3

as_root() {
    case $1 in
        spoil-launches) chmod 0 "$TESTBED_DIR/oar/run" ;;
        drain) oarnodesetting -h "$2" --drain "$3" ;;
        repair)
            chmod 755 "$TESTBED_DIR/oar/run"
            for node in $TESTBED_OAR_NODES; do oarnodesetting -s Alive -h "$node"; done
            ;;
        *) testbed oar "$@" ;;
    esac
}
