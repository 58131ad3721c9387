"""A run's use of pools of fast storage."""
