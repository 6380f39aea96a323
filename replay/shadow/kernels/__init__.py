"""Stand-ins for kernels that cannot run here, so that the index code around them still does."""
