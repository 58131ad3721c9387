#!/bin/bash
# Stands in for srun where a script has no Slurm allocation: starts each task on this machine.
tasks=${SLURM_NTASKS:-1}
while [[ $1 = -* ]]; do
    option=$1
    shift
    case $option in
    --) break ;;
    -n | --ntasks) tasks=$1; shift ;;
    --ntasks=*) tasks=${option#*=} ;;
    -n*) tasks=${option#-n} ;;
    -[cGJmNprtwx] | --cpus-per-task | --nodes | --mem | --mem-per-cpu | --gres | --gpus | --mpi | \
        --time | --job-name | --ntasks-per-node | --het-group | --cpu-bind) shift ;;
    -[Deio]* | --chdir* | --error* | --input* | --output* | --multi-prog)
        echo "srun: $option needs Slurm. Use the shell for it, or run with --on slurm." >&2
        exit 2 ;;
    esac
done
for word; do
    if [[ $word = : ]]; then
        echo "srun: a heterogeneous step needs Slurm. Run with --on slurm." >&2
        exit 2
    fi
done
export SLURM_NTASKS=$tasks SLURM_NODEID=0 SLURM_PROCID=0 SLURM_LOCALID=0
((tasks > 1)) || exec "$@"
pids=() worst=0
for ((rank = 0; rank < tasks; rank++)); do
    SLURM_PROCID=$rank SLURM_LOCALID=$rank "$@" &
    pids+=($!)
done
for pid in "${pids[@]}"; do
    wait "$pid"
    status=$?
    ((status > worst)) && worst=$status
done
exit "$worst"
