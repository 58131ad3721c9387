"""The open queue: how clients add jobs, and how whichever controller holds the lease runs them."""
