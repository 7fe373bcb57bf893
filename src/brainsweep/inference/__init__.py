"""Fitted models: one fold's model, and a saved model that is loaded, applied to new scans or adapted to a scanner."""
