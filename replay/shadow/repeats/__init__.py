"""Replay a repeated layer once, and skip the layers that would do the same.

Without weights, the 80 layers of a large model are nearly always one and the same computation, and
running them all takes nine times as long. But layers that look alike can differ: one may read its
own number, count its calls in a global, or hold a table of another size. Skipping that one would
clear a faulty job. So a layer is skipped only where everything that it could read is the same as
for a layer that ran:

- `description` lists all that code can reach from the layer and from its arguments. Whatever
  it cannot see into makes the layer run.
- `layers` gives one `LayerKind` to the layers whose descriptions agree, but for scalar attributes
  that vary among them, such as ``layer_idx``.
- `skipper` runs the first of a kind. Its `spies` see which of those attributes it reads, and what
  it does with the key-value cache. If it changed nothing else, its `effects` are noted: its
  entries in the ledger, and a copy of its result.
- A later layer with the same kind, arguments and values of those attributes gets the same effects
  without running. As a last safeguard it must have run once, in an earlier call, and matched them.

So with ``if self.layer_idx % 2: x = x[:, index]`` in its forward, every layer runs, since each
reads a number of its own. With ``if self.is_local:`` one runs for each of the two values.
"""
