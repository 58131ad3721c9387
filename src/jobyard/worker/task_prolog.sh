#!/bin/sh
# Slurm runs this before each task that a pilot's job starts with srun. It has just given the task
# all of the pilot's cores and GPUs, and these lines give it the job's again.
echo "export SLURM_CPUS_ON_NODE=$JOBYARD_CORES"
echo "export SLURM_JOB_CPUS_PER_NODE=$JOBYARD_CORES"
[ -z "${JOBYARD_GPUS+set}" ] || echo "export CUDA_VISIBLE_DEVICES=$JOBYARD_GPUS"
