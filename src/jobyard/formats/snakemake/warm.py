"""A worker imports this once, so that the jobs forked from it find Snakemake loaded."""

from jobyard.formats.snakemake import engine, node  # noqa: F401

engine.warm_up()
