"""Snakemake's own options, from a profile or `--snakemake`: which hold, and which are refused."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Final

from jobyard.model.errors import JobyardError

# Snakemake applies these itself, or they become Jobyard's options.
_HONOURED: Final = """
    targets snakefile profile workflow_profile directory config configfile replace_workflow_config
    cores jobs local_cores max_threads resources set_threads set_resources default_resources
    set_scatter envvars keep_going retries latency_wait force forceall forcerun prioritize until
    omit_from batch allowed_rules allow_ambiguity strict_dag_evaluation consider_ancient
    rerun_triggers rerun_incomplete ignore_incomplete notemp all_temp omit_flags no_hooks groups
    local_groupid shadow_prefix skip_script_cleanup drop_metadata benchmark_extended wrapper_prefix
    max_checksum_file_size max_inventory_time queue_input_wait_time persistence_backend
    persistence_backend_db_url software_deployment_method use_conda use_apptainer use_envmodules
    conda_prefix conda_base_path conda_frontend conda_cleanup_pkgs
    conda_not_block_search_path_envvars apptainer_prefix apptainer_args default_storage_provider
    default_storage_prefix local_storage_prefix keep_storage_local_copies not_retrieve_storage
    wait_for_free_local_storage
"""
# These are about Snakemake's own display, locks and scheduler, and change no result.
_MOOT: Final = """
    printshellcmds quiet verbose nocolor show_failed_logs nolock force_use_threads jobname
    max_jobs_per_second max_jobs_per_timespan max_status_checks_per_second
    seconds_between_status_checks
"""
_ACCEPTED: Final = frozenset((_HONOURED + _MOOT).split())
_INSTEAD: Final = {
    "executor": "Choose the site with --on, and add --snakemake='--executor local'.",
    "dryrun": "Use `jobyard run -n`.",
    "touch": "Use `jobyard run --touch`.",
    "unlock": "Jobyard leaves no lock to remove.",
    "immediate_submit": "Use `jobyard run --submit-all`.",
    "keep_incomplete": "Jobyard keeps a failed job's outputs in .jobyard/aside. Remove the option.",
}


def refuse_unhonoured(given: Mapping[str, Any], flags: Mapping[str, str], place: str) -> None:
    """`given` holds the options that differ from Snakemake's defaults."""
    for name, value in given.items():
        if name in _ACCEPTED or name.startswith(("storage_", "scheduler")):
            continue
        if (name, value) != ("executor", "local"):
            remedy = "Remove it from --snakemake or the profile, or use Snakemake itself for this."
            problem = f"Jobyard cannot honour Snakemake's option {flags[name]}"
            raise JobyardError(problem, _INSTEAD.get(name, remedy), place)
