user=sshtest
workers=4

# As on a login node that adopts a session into the user's running job.
before_up() { export TESTBED_SSH_SETENV="SLURM_JOB_ID=77 SLURM_CONF=/kept"; }
