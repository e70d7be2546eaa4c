"""The layer sweep: spec (what to score), plan (in which passes), executor, and runner (resume, workers)."""
