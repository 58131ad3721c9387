user=condortest
workers=6
packages=(htcondor)

before_up() {
    rm -rf "$TESTBED_DIR/htcondor/pool"
    mkdir -p "$TESTBED_DIR/htcondor/config.d"
    cat >"$TESTBED_DIR/htcondor/config.d/tests" <<'END'
NUM_CPUS = 8
MAX_JOBS_PER_OWNER = 60
MAX_JOBS_PER_SUBMISSION = 50
SUBMIT_REQUIREMENT_NAMES = Project
SUBMIT_REQUIREMENT_Project = Project =!= "closed"
SUBMIT_REQUIREMENT_Project_REASON = "that project is closed"
SYSTEM_PERIODIC_HOLD = JobStatus == 2 && Project =?= "greedy"
SYSTEM_PERIODIC_HOLD_REASON = "Job has gone over its memory limit"
ENABLE_URL_TRANSFERS = True
FILETRANSFER_PLUGINS = $(LOCAL_DIR)/../vault_plugin
END
    # The pool's only transfer plugin. vault:///PATH is a path on this machine.
    install /dev/stdin "$TESTBED_DIR/htcondor/vault_plugin" <<'END'
#!/bin/sh
[ "$1" = -classad ] || exec /bin/cp "${1#vault://}" "${2#vault://}"
printf '%s\n' 'PluginVersion = "1"' 'PluginType = "FileTransfer"' 'SupportedMethods = "vault"'
END
}
