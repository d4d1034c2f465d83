"""All SQL access: jobs, batches, outcomes and models. The database is the source of truth for accepted reviews."""
