"""The part of a preflight that runs inside the job: watch its first steps, then take its loaders over."""
