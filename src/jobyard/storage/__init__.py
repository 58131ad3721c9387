"""A site's `storage`: an object store in place of a shared file system."""
