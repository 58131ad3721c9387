"""Carry wake-ups between the controller and its pilots over TLS, and sandboxed pilots' files."""
