"""Resolve a study and its tables into the plan that every job reads: scans, labels, folds and batches."""
