"""Record inside a notebook or another running process: `replay.capture` and the magics."""
