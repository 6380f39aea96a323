"""Find the batches that will assert, before the job reaches them."""
