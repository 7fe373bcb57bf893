"""Helpers that every other package shares: errors, files, cache keys, devices, processes and timing."""
