"""Move a job's files to where it runs, and its results back.

`manifest` says which paths travel, `tree` what of a folder does, and `rename` how a finished copy
gets its name. The other modules carry the bytes.
"""
