"""The pure core: events in, instructions out. No I/O, no clock and no threads."""
