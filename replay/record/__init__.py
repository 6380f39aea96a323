"""The recorder, which runs inside the job and writes its capture.

It is loaded under a private package name, and needs only torch and the standard library.

  hooks        intercept a fetch, a model call, an asserting op or a backward pass
  gate         keeps the recorder's failures away from the job
  recorder     turns what was intercepted into events, with `calls` and `operands`
  rank_writer  brings an event's tensors to the host
  log          puts the event on the disk

Much of this runs at every step and every generated token. tests/device/test_cost.py limits the
Python calls that it may add, so some loops and helpers are written out in place.
"""
