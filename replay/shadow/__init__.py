"""Run a model on the CPU without its weights. Only `client` is safe to import without torch."""
