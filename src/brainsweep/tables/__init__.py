"""Parsing of the tables that users supply, in any common format, encoding and locale."""
