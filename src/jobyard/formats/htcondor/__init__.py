"""HTCondor's submit files, and DAGMan's."""
