"""What is done to a pool of fast storage: its ledger, the steps of a buffer, and upkeep."""
