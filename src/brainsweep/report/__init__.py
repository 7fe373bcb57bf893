"""Present what the analysis found: the page, every figure and sentence in it, and the tables' files."""
