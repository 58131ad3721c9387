"""Run jobs in their rules' software. Each script here sets up a layer, and starts the next."""
