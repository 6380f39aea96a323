"""Run the job as it would run without us, and keep what only its parent can see."""
