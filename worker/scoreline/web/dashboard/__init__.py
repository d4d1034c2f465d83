"""The dashboard: its static files, and its private API under /page."""
