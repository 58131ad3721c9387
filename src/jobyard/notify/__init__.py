"""Deliver the events of a run to files, mail and chat."""
