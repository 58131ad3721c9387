"""Admit a run's jobs to pools, and stage their data in and out of their buffers."""
