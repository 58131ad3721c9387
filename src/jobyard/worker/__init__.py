"""Runs jobs in an allocation and writes their receipts. Starts fast; imports only the model."""
