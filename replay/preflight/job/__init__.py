"""The part of a preflight that runs inside the job: watch its first steps, cancel it, and check its loaders."""
