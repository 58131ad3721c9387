"""From rules to a graph of jobs; and which of those are stale, and why."""
