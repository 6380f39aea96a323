"""Watch for the birth of a NaN. `watch.py` has the method."""
