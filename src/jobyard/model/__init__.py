"""Plain typed data that every other layer shares. Imports nothing of ours."""
