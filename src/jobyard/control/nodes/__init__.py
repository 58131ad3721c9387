"""Keep a site's work off its bad nodes."""
