"""The state folder's database, and the lease that admits one writer."""
