"""`Submitter`, and the input sources that pass reviews to it."""
