"""Calls of each op that has a rule.

Each takes the checked operand, and makes the rest on the default device.
"""

import torch
import torch.nn.functional as F

N = 5


def table(*shape):
    return torch.ones(*shape or (N, 2))


INDEXING = [
    ("embedding", lambda i: F.embedding(i, table(), padding_idx=0)),
    ("embedding", lambda i: torch.embedding_renorm_(table(), i, 1.0, 2.0)),
    ("embedding_bag", lambda i: F.embedding_bag(i, table(), torch.tensor([0, 2]))),
    ("index_select", lambda i: table(2, N).index_select(1, i)),
    ("index_select", lambda i: table().to_sparse().index_select(0, i)),
    ("index_select", lambda i: table(2, N).to_sparse(1).index_select(1, i)),
    ("index", lambda i: table(2, N)[:, i]),
    ("index", lambda i: torch.ops.aten._unsafe_index(table(N), [i])),
    ("index", lambda i: table(3, 1, N)[torch.ones(3, 1, dtype=torch.bool), i]),
    ("index_put", lambda i: table(N).index_put((i,), table(3))),
    ("index_put", lambda i: table(N).index_put_((i,), table(3), accumulate=True)),
    ("index_put", lambda i: torch.ops.aten._unsafe_index_put(table(N), [i], table(3))),
    ("index_fill", lambda i: table().index_fill(0, i, 0)),
    ("index_copy", lambda i: table(N).index_copy(0, i, table(3))),
    ("index_add", lambda i: table(N).index_add(0, i, table(3))),
    ("index_reduce", lambda i: table(N).index_reduce(0, i, table(3), "amax")),
    ("take", lambda i: table(N).take(i)),
    ("put", lambda i: table(N).put_(i, table(3))),
    ("gather", lambda i: table(1, N).gather(-1, i[None])),
    ("scatter", lambda i: table(N).scatter(0, i, 2.0)),
    ("scatter_add", lambda i: table(N).scatter_add(0, i, table(3))),
    ("scatter_reduce", lambda i: table(N).scatter_reduce(0, i, table(3), "amax")),
    ("nll_loss", lambda i: F.cross_entropy(table(3, N), i)),
    ("nll_loss", lambda i: F.cross_entropy(table(1, N, 3), i[None], ignore_index=-1)),
    ("multi_margin_loss", lambda i: F.multi_margin_loss(table(3, N), i)),
    (
        "max_unpool2d",
        lambda i: torch._C._nn.max_unpool2d(table(1, 1, 1, 3), i.view(1, 1, 1, 3), (1, N)),
    ),
    (
        "max_unpool3d",
        lambda i: torch._C._nn.max_unpool3d(
            table(1, 1, 1, 1, 3), i.view(1, 1, 1, 1, 3), (1, 1, N), (1,) * 3, (0,) * 3
        ),
    ),
    ("masked_scatter", lambda i: table(3, 2).masked_scatter((i > 0)[:, None], table(3))),
    ("repeat_interleave", lambda i: torch.repeat_interleave(i.abs(), output_size=6)),
    (
        "sparse_compressed_tensor",
        lambda i: torch._validate_compressed_sparse_indices(
            True, torch.tensor([0, 2, 3]), i, 2, N, 3
        ),
    ),
    ("_assert_async", lambda i: torch._assert_async(i[1])),
]
PROBABILITIES = [
    ("binary_cross_entropy", lambda p: F.binary_cross_entropy(p, table(3))),
    ("binary_cross_entropy", lambda p: F.binary_cross_entropy(table(3) / 2, p)),
    ("multinomial", lambda p: torch.multinomial(p, 1)),
    ("multinomial", lambda p: torch.multinomial(p, 2, replacement=True)),
    ("multinomial", lambda p: torch.multinomial(p.double() * 1e-60, 1)),
    ("multinomial", lambda p: torch.multinomial(p.double() * 1e-320, 1)),
    ("multinomial", lambda p: torch.multinomial(p.half() * 1e-7, 1)),
    ("multinomial", lambda p: torch.multinomial(p.half() * 4e4, 1)),
    ("bernoulli", torch.bernoulli),
    ("bernoulli", lambda p: table(3).bernoulli_(p)),
    ("poisson", lambda p: torch.poisson(p.clamp(max=9))),
]


def bag(offsets, **options):
    return lambda i: F.embedding_bag(i, table(), torch.tensor(offsets), **options)


def segments(reduction, *shape):
    return lambda offsets: torch.segment_reduce(table(*shape), reduction, offsets=offsets)


def multilabel(target):
    return F.multilabel_margin_loss(table(1, 3), target[None])


def grouped(left, right, dtype=torch.bfloat16):
    return lambda ends: torch._grouped_mm(left.to(dtype), right.to(dtype), ends.int())


def scaled(scale_dtype):
    rows, experts = (
        table(32, 16).to(torch.float8_e4m3fn),
        table(2, 16, 16).to(torch.float8_e4m3fn).mT,
    )
    scales = table(32).to(scale_dtype), table(2, 16).to(scale_dtype)
    return lambda ends: torch._scaled_grouped_mm(rows, experts, *scales, ends.int())


EXPERTS = grouped(table(32, 16), table(2, 16, 16))
# The op, a call and its operand, and what CUDA does with it.
DISAGREEMENTS = [
    ("embedding_bag", bag([0, 3, 1]), [0, 1, 2, 3], "asserts"),
    ("embedding_bag", bag([0, 5]), [0, 1, 2, 3], "asserts"),
    ("embedding_bag", bag([0, 2], include_last_offset=True), [0, 1, N], "asserts"),
    ("embedding_bag", bag([1, 2]), [0, 1, 2], "passes"),
    ("segment_reduce", segments("sum", 4, 2), [0, 3, 1, 4], "asserts"),
    ("segment_reduce", segments("mean", 4), [0, 3, 1, 4], "asserts"),
    ("segment_reduce", segments("sum", 4), [0, 3, 1, 4], "passes"),
    (
        "multinomial",
        lambda p: torch.multinomial(p.half(), 2, replacement=True),
        [6e4, 6e4],
        "asserts",
    ),
    ("multinomial", lambda p: torch.multinomial(p.half(), 2), [6e4, 6e4], "passes"),
    (
        "multinomial",
        lambda p: torch.multinomial(p.bfloat16(), 2, replacement=True),
        [6e4, 6e4],
        "passes",
    ),
    ("ctc_loss", lambda t: F.ctc_loss(table(6, 1, N), t[None], [6], [2]), [1, N, 99], "unchecked"),
    ("ctc_loss", lambda t: F.ctc_loss(table(6, 1, N), t[None], [6], [2]), [1, 2, 99], "passes"),
    ("ctc_loss", lambda t: F.ctc_loss(table(6, 2, N), t, [6, 6], [2, 1]), [1, 2, N], "unchecked"),
    ("multilabel_margin_loss", multilabel, [3, -1, 0], "unchecked"),
    ("multilabel_margin_loss", multilabel, [2, -100, 7], "passes"),
    ("_grouped_mm", EXPERTS, [3, 32], "passes"),
    ("_grouped_mm", EXPERTS, [0, 5], "passes"),
    ("_grouped_mm", EXPERTS, [5, 3], "asserts"),
    ("_grouped_mm", EXPERTS, [-1, 3], "asserts"),
    ("_grouped_mm", EXPERTS, [3, 33], "asserts"),
    ("_grouped_mm", grouped(table(32, 16), table(2, 16, 16), torch.float32), [5, 3], "passes"),
    ("_grouped_mm", grouped(table(16, 32).T, table(2, 16, 16)), [3, 32], "asserts"),
    ("_grouped_mm", grouped(table(16, 32).T, table(2, 16, 16)), [8, 31], "passes"),
    ("_grouped_mm", grouped(table(16, 32), table(32, 16)), [3, 32], "asserts"),
    (
        "_grouped_mm",
        grouped(table(32, 16).T, table(32, 16)),
        [3, 32],
        "passes",
    ),  # the gradient of the experts
    ("_grouped_mm", grouped(table(2, 16, 16), table(32, 16).T), [3, 32], "asserts"),
    ("_grouped_mm", grouped(table(2, 16, 16), table(32, 16).T), [8, 32], "passes"),
    ("_scaled_grouped_mm", scaled(torch.float32), [3, 32], "passes"),
    ("_scaled_grouped_mm", scaled(torch.float32), [3, 33], "asserts"),
    ("_scaled_grouped_mm", scaled(torch.float8_e8m0fnu), [5, 3], "passes"),
    ("_scaled_grouped_mm", scaled(torch.float8_e8m0fnu), [3, 33], "asserts"),
]


# Whether the call counts a negative index from the end in deterministic mode.
DETERMINISTIC = [
    (lambda i: table(N).index_add(0, i, table(1)), True),
    (lambda i: table(N).index_copy_(0, i, table(1)), True),
    (lambda i: table(N).scatter(0, i, table(1)), True),
    (lambda i: table(N).scatter_(0, i, table(1), reduce="add"), True),
    (lambda i: table(N).scatter_add(0, i, table(1)), True),
    (lambda i: table(N).scatter_reduce(0, i, table(1), "sum"), True),
    (lambda i: table(N).scatter_reduce_(0, i, table(1), "mean"), True),
    (lambda i: table(N).scatter(0, i, 1.0), False),
    (lambda i: table(N).scatter(0, i, 1.0, reduce="add"), False),
    (lambda i: table(N).scatter(0, i, table(1), reduce="multiply"), False),
    (lambda i: table(N).scatter_reduce(0, i, table(1), "amax"), False),
    (lambda i: table(N).scatter_reduce(0, i, table(1), "sum", include_self=False), False),
    (lambda i: table(N).gather(0, i), False),
    (lambda i: table(N).index_select(0, i), False),
]
# Whether the call asserts when it is given the index 0.
EMPTY_TABLES = [
    (lambda i: table(0, 4).index_select(0, i), True),
    (lambda i: F.embedding(i, table(0, 4)), True),
    (lambda i: F.embedding_bag(i[None], table(0, 4)), True),
    (lambda i: table(1, 0).gather(1, i[None]), True),
    (lambda i: table(0).scatter(0, i, 1.0), True),
    (lambda i: table(0).scatter_add(0, i, table(1)), True),
    (lambda i: table(0, 4).index_add(0, i, table(1, 4)), True),
    (lambda i: table(0).index_copy(0, i, table(1)), True),
    (lambda i: table(0).index_fill(0, i, 1.0), True),
    (lambda i: table(0).index_put((i,), table(1), accumulate=True), True),
    (lambda i: F.nll_loss(table(2, 0), torch.cat([i - 100, i])), True),
    # The host refuses these,
    (lambda i: table(0, 4)[i], False),
    (lambda i: table(0).index_put((i,), table(1)), False),
    (lambda i: table(0).take(i), False),
    (lambda i: table(0).put(i, table(1)), False),
    # and these give a kernel nothing to do.
    (lambda i: table(0, 4).index_select(0, i[:0]), False),
    (lambda i: table(2, 0).index_select(0, i + 7), False),
    (lambda i: F.nll_loss(table(1, 0), i - 100), False),
]
