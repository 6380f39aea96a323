"""The engine, which runs a model's ops on tensors whose values may be unknown.

Start at `dispatch`. `unknown` has the tensor without values, `shapes` and `stand_ins` give an op's
shapes, and `ranges` and `arithmetic` the bounds of its values. `ledger` applies CUDA's rules,
`guesses` answers where Python reads an unknown value, and `tape` keeps the ops that decide further
batches.
"""
