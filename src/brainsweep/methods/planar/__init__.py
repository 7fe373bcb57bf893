"""The 2D encoder, and the code that the methods which use it have in common."""
