"""Find the user's own files and the installed programs that a job runs, with nothing declared."""
