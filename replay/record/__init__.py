"""The recorder. It runs inside the job, under a private name, and needs only torch and the standard library."""
