"""Snakemake's own options, from a profile or `--snakemake`: which hold, and which are refused."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Final

from jobyard.model.errors import JobyardError
from jobyard.model.job import LOCAL

SITES: Final = {"local": LOCAL, "slurm": "slurm", "cluster-generic": "cluster"}  # by executor

# The options of those executors, with their types. A profile may have them without the plugin.
PLUGIN_OPTIONS: Final[Mapping[str, type]] = {
    f"{plugin}_{name}": kind
    for plugin, kind, names in (
        ("slurm", str, "qos reservation exclude_failed_nodes jobname_prefix partition_config"),
        ("slurm", str, "status_command array_jobs logdir efficiency_report_path"),
        ("slurm", int, "array_limit status_attempts init_seconds_before_status_checks"),
        ("slurm", int, "delete_logfiles_older_than"),
        ("slurm", float, "efficiency_threshold"),
        ("slurm", bool, "requeue no_requeue no_account keep_successful_logs efficiency_report"),
        ("slurm", bool, "disable_memory_fudge pass_command_as_script"),
        ("cluster_generic", str, "submit_cmd status_cmd cancel_cmd sidecar_cmd"),
        ("cluster_generic", int, "cancel_nargs"),
    )
    for name in names.split()
}

# Snakemake applies these itself, or they become Jobyard's options, or Jobyard always does so.
_HONOURED: Final = """
    targets snakefile profile workflow_profile directory config configfile replace_workflow_config
    cores jobs local_cores max_threads resources set_threads set_resources default_resources
    set_scatter envvars keep_going retries latency_wait force forceall forcerun prioritize until
    omit_from batch allowed_rules allow_ambiguity strict_dag_evaluation consider_ancient
    rerun_triggers rerun_incomplete ignore_incomplete notemp all_temp omit_flags no_hooks groups
    group_components local_groupid shadow_prefix skip_script_cleanup drop_metadata keep_incomplete
    benchmark_extended wrapper_prefix max_checksum_file_size max_inventory_time persistence_backend
    persistence_backend_db_url software_deployment_method use_conda use_apptainer use_envmodules
    conda_prefix conda_base_path conda_frontend conda_cleanup_pkgs queue_input_wait_time
    conda_not_block_search_path_envvars apptainer_prefix apptainer_args default_storage_provider
    default_storage_prefix local_storage_prefix remote_job_local_storage_prefix shared_fs_usage
    keep_storage_local_copies not_retrieve_storage wait_for_free_local_storage nolock
    show_failed_logs executor precommand jobscript max_jobs_per_second max_jobs_per_timespan
    seconds_between_status_checks slurm_qos slurm_reservation slurm_exclude_failed_nodes
    slurm_jobname_prefix slurm_partition_config slurm_status_command slurm_array_jobs slurm_requeue
    slurm_no_account slurm_keep_successful_logs slurm_disable_memory_fudge
    slurm_pass_command_as_script cluster_generic_submit_cmd cluster_generic_status_cmd
    cluster_generic_cancel_cmd cluster_generic_cancel_nargs
"""
# These change no result, and have no effect. Each group has what Jobyard offers in their place.
_WITHOUT_EFFECT: Final = {
    "printshellcmds": "`jobyard run -n` shows the commands",
    "quiet verbose nocolor logger debug_dag": "see `jobyard run -q` and `-v`",
    "jobname": "see -o job_name",
    "scheduler scheduler_greediness scheduler_subsample scheduler_solver_path scheduler_ilp_solver "
    "scheduler_ilp_solver_path scheduler_greedy_greediness force_use_threads slurm_array_limit "
    "scheduler_greedy_omit_prioritize_by_temp_and_input": "Jobyard has its own scheduler",
    "max_status_checks_per_second slurm_status_attempts "
    "slurm_init_seconds_before_status_checks": "see -o poll",
    "slurm_no_requeue": "Jobyard starts a preempted job again",
    "slurm_logdir slurm_delete_logfiles_older_than": "see `jobyard logs`",
    "slurm_efficiency_report slurm_efficiency_report_path "
    "slurm_efficiency_threshold": "see `jobyard report`",
}
_ACCEPTED: Final = frozenset(" ".join([_HONOURED, *_WITHOUT_EFFECT]).split())
_INSTEAD: Final = {
    "cache": "Use `jobyard run --cache DIR`, and give the rules `cache: True`.",
    "dryrun": "Use `jobyard run -n`.",
    "touch": "Use `jobyard run --touch`.",
    "unlock": "Jobyard leaves no lock. For one of Snakemake's, use `snakemake --unlock`.",
    "immediate_submit": "Use `jobyard run --submit-all`.",
}


def refuse_unhonoured(given: Mapping[str, Any], flags: Mapping[str, str], place: str) -> None:
    """Refuse the options that Jobyard would not carry out.

    `given` holds the options that differ from Snakemake's defaults.
    """
    for name in given:
        if name not in _ACCEPTED and not name.startswith("storage_"):
            remedy = "Remove it from --snakemake or the profile, or use Snakemake itself for this."
            problem = f"Jobyard cannot honour Snakemake's option {flags[name]}"
            raise JobyardError(problem, _INSTEAD.get(name, remedy), place)


def without_effect(given: Mapping[str, Any], flags: Mapping[str, str]) -> str:
    """List the given options that have no effect, each group with what takes its place."""
    return "; ".join(
        f"{', '.join(own)} ({instead})"
        for names, instead in _WITHOUT_EFFECT.items()
        if (own := [flags[name] for name in names.split() if name in given])
    )


def site_of(executor: str, *, has_site: bool) -> str:
    """The site that an executor stands for, or nothing if the user `has_site` of their own."""
    if executor in ("dryrun", "touch") or not (has_site or executor in SITES):
        remedy = _INSTEAD.get(executor, "Choose the site with --on.")
        raise JobyardError(f"Jobyard cannot honour Snakemake's --executor {executor}", remedy)
    return "" if has_site else SITES[executor]
