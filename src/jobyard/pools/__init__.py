"""A pool of fast storage: its ledger, its folders and the steps that stage a buffer."""
