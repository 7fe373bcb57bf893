"""Implement the steps of the levels: masking, bias correction and registration."""
