user=tbuser
workers=8
testbeds=(sharedfs slurm ssh)
plain=(sharedfs slurm)
namespaces=(--net --mount) # so that nothing else on this machine meets a network mount
packages=("snakemake>=9.20,<10" scikit-learn)

before_up() {
    local etc=$TESTBED_DIR/slurm/etc
    export SLURM_TESTBED_CPUS=16 SLURM_TESTBED_NODE_SETTINGS="Features=fast Gres=gpu:tiny:2"
    rm -rf "$TESTBED_DIR"/slurm/{state,db,log}
    mkdir -p "$etc"
    # Slurm wants a device file for each GPU, and never opens it.
    printf 'Name=gpu Type=tiny File=/dev/%s\n' null zero >"$etc/gres.conf"
    cat >"$etc/base.conf" <<END
GresTypes=gpu
AccountingStorageEnforce=limits,qos
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
SchedulerParameters=batch_sched_delay=0,bf_interval=2,sched_interval=2
PartitionName=short Nodes=n1,n2 MaxTime=5
PartitionName=hidden Nodes=ALL Hidden=YES
PartitionName=urgent Nodes=ALL PriorityTier=2
END
    cp "$etc/base.conf" "$etc/extra.conf"

    # The SSH hosts are login nodes. tb-isolated shares only `remote` with the cluster.
    export TESTBED_SSH_LOGIN=$user TESTBED_SSH_SETENV="SLURM_CONF=$etc/slurm.conf"
    export TESTBED_SSH_KEEP=$etc:$TESTBED_DIR/slurm/run:$TESTBED_DIR/remote
    rm -rf "$TESTBED_DIR/remote"
    install -d -o "$user" "$TESTBED_DIR/remote"
}

after_up() {
    {
        sacctmgr -i add qos one-job MaxSubmitJobsPerUser=1
        sacctmgr -i add qos two-jobs MaxSubmitJobsPerUser=2
        sacctmgr -i add qos brief MaxWall=5
        sacctmgr -i add account lab,other
        sacctmgr -i add user "$user" Account=lab,other DefaultAccount=lab \
            QOS=normal,one-job,two-jobs,brief
    } >/dev/null
}

# up | crash NAME | pause slurmctld | resume slurmctld | job suspend|resume ID
# | lose NODE | reboot | node NAME drain|resume | configure [SETTING...]
# | sharedfs check|counts|drop | sharedfs latency MILLISECONDS | sharedfs caches [SECONDS]
as_root() {
    local cluster=$TESTBED_DIR/slurm pid node
    case $1 in
    pause | resume)
        read -r pid _ <"$cluster/run/$2.id"
        kill "-$([[ $1 == pause ]] && echo STOP || echo CONT)" "$pid" ;;
    node) scontrol update NodeName="$2" State="$3" Reason=test ;;
    lose) # a crash, without the minute that Slurm takes to notice one
        testbed slurm crash "$2"
        scontrol update NodeName="$2" State=down Reason=test ;;
    reboot) # every node, which then runs nothing and is in service
        for node in n1 n2 n3; do as_root lose "$node"; done
        scontrol update NodeName=n1,n2,n3 State=undrain
        testbed slurm up ;;
    sharedfs)
        case $2 in
        latency) SHAREDFS_LATENCY_MS=$3 testbed sharedfs tune ;;
        caches)
            SHAREDFS_FILE_CACHE=${3:+$3 $3} SHAREDFS_FOLDER_CACHE=${3:+$3 $3} testbed sharedfs tune
            testbed sharedfs drop ;;
        *) testbed "$@" ;;
        esac ;;
    reserve)
        scontrol create reservation ReservationName="$2" Nodes="$3" Users="$user" \
            StartTime=now Duration=10 Flags=maint,ignore_jobs ;;
    unreserve) scontrol delete ReservationName="$2" ;;
    job) scontrol "$2" "$3" ;;
    configure)
        { cat "$cluster/etc/base.conf"; printf '%s\n' "${@:2}"; } >"$cluster/etc/extra.conf"
        scontrol reconfigure ;;
    *) testbed slurm "$@" ;;
    esac
}
