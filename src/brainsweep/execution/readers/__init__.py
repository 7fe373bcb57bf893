"""Readers of what earlier jobs stored under results/, shared by the stages and the report."""
