"""The `brainsweep` command."""
