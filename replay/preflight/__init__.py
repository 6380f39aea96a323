"""Find the batches that will assert, before the job reaches them.

A step of the user's loop becomes a `Program`, a function of its batch. `job/` learns it from the
first steps of a job that `launch.py` starts, and `direct.py` makes it from a given model. The
`Inspector` then puts every batch of a loader to the `Judge`, and keeps its rank's findings.
`conclusion.py` joins the ranks, and has the first fault diagnosed as if it had happened.
"""
