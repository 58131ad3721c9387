"""Send tests to a sample of a site's nodes, and say which of them work."""
