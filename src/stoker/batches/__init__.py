"""Batch jobs: their input files, their results, the runner, and the store behind /v1/files and /v1/batches."""
