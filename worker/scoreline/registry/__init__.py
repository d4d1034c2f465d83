"""Model storage, name resolution and the disk cache."""
