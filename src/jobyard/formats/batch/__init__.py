"""Batch scripts, as people write them for sbatch and oarsub."""
