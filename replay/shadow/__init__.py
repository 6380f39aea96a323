"""The replay: a recorded call runs on the CPU, on a model that is rebuilt without its weights.

`client` asks, in the terms of `protocol` and `edits`. Those three import no torch. In the `worker`
process, `replayer` answers: `model` rebuilds the model, `run` makes one pass through it on the
`engine` and a pretended `device`, and `outcomes` draws one outcome from the passes. `repeats` skips
layers that are alike, `kernels` and `kernel_fallback` stand in for what cannot run here, and
`checkpoint` reads real weights. `lineage` and `derivation` then follow a fault back, and
`comparison` checks the replay against the job's own record.
"""
