"""Watch for the birth of a NaN: the op, module and batch where it first appears.

`watch.py` has the method.
"""
