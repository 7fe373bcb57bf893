"""Check the quality of volumes without using labels."""
