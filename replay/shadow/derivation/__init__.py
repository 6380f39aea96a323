"""Show how a faulty op's index and its bound were made, line by line.

An index is seldom wrong where it is used. In ``self.pos_embed[:, index]``, the index may come from
an `arange` twenty lines up, which starts at a number that was worked out from the input's height.

One more pass of the failing call runs under two observers (`history.py`). The first sees each op,
and notes which tensors its results were made from. The second sees each Python statement, and notes
the numbers that it read and the statement that had assigned each. Together they form a graph, which
`walk.py` follows back from the failing op, to the inputs, buffers and attributes where it starts.
Nothing here knows any model or any kind of fault. For

    start = (self.size - height) // 2
    index = torch.arange(start, start + height)
    return self.pos_embed[:, index]

the first observer links the lookup to the `arange`, which took Python's numbers. The second links
those to the first line, and so to the attribute ``size`` and to the input that gave ``height``.
"""
