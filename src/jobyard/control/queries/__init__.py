"""What the commands and the pages read. Nothing here writes the store."""
