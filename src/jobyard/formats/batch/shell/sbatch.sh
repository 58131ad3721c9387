stand_in_for_sbatch() {
    local word
    for word; do
        if [[ $word = *after*:* ]] && has_unknown_id "$word"; then
            refuse "Slurm does not know this job's number." \
                "Run with --on slurm --pilots off, and depend on \$SLURM_JOB_ID."
        fi
    done
    # It is this job's, and would override the new one's own.
    jobyard_environment+=$'\nunset SRUN_CPUS_PER_TASK'
    real "$@"
}
