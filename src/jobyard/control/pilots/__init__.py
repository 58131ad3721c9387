"""A site's pilots, from the request for one to its end."""
