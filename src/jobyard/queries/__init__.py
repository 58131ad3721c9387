"""Read-only answers about a folder, which the command line and the pages share."""
