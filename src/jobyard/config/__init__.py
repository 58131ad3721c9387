"""Settings from files, flags and variables, read into typed values."""
