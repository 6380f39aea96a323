"""What a preflight does inside the job: watch its first steps, cancel it, and check its data."""
