"""Run a graph of jobs on a laptop or a cluster."""

__version__ = "0.1.0"
