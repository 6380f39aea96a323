"""Find the other samples in a dataset that would hit a fault."""
