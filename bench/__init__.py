"""Jobyard's speed against ninja, make and Python's start-up: `make bench ARGS=--help`."""
