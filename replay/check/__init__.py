"""`crash.check`: try the user's own model or batch in place of the recorded ones."""
