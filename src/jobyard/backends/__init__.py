"""Back ends obtain allocations from a system. They know nothing of graphs."""
