"""Obtain and watch allocations and pilots, and report what becomes of their attempts."""
