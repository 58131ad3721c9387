source "$here/systems/slurm.sh"
testbeds=(sharedfs strict)
plain=("${testbeds[@]}")
packages+=(snakemake-executor-plugin-slurm snakemake-storage-plugin-fs) # for Snakemake's profiles
export SLURM_TESTBED_NODES=4 STRICT_TESTBED_RELEASE=$TESTBED_DIR/debian13

# What depends most on Slurm's version: its tables, its variables, and srun.
borrowed=(
    tests/clusters/test_slurm.py::TestConformance
    tests/clusters/test_slurm.py::test_ranks_run_on_each_node
    tests/clusters/test_slurm.py::test_a_heterogeneous_job_is_one_member
    tests/clusters/test_slurm.py::test_a_waiting_job_has_slurms_reason
    tests/clusters/test_slurm_pilots.py::test_a_run_inside_an_allocation_uses_all_of_its_nodes
)

before_up() { rm -rf "$TESTBED_DIR"/slurm/{state,db,log}; }
after_up() { :; }
as_root() { testbed strict "$@"; }
