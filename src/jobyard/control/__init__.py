"""Does what the scheduler decides. The only writer of the store."""
