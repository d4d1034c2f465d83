"""The processes that claim, score and commit batches, and their supervisor."""
