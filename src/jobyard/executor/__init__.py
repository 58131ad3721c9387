"""`jobyard.Executor`: a client of the open queue whose jobs are Python calls."""
