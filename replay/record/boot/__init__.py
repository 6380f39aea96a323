"""The module that `replay capture` puts on a job's path, for Python to run as it starts."""
