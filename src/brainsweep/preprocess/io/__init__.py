"""Read and write scan files."""
