"""Get jobs to the places where they run, and their results back."""
