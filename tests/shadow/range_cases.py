"""For each entry of RANGES, calls that reach it.

`a` and `b` are drawn tensors of one shape, and `x` is a number.
"""

import torch
import torch.nn.functional as F

aten = torch.ops.aten


def wide():
    return torch.empty(0, dtype=torch.float64)


def long():
    return torch.empty(0, dtype=torch.long)


def first(a):
    """An index that picks a's first row."""
    return torch.zeros(min(len(a), 1), dtype=torch.long)


def checkered(a):
    return torch.arange(a.numel()).view(a.shape) % 2 == 0


def forms(name, **options):
    """A binary op with a tensor, a number and a 0-d tensor, in place, and into a wider output."""
    function, method = getattr(torch, name), getattr(torch.Tensor, f"{name}_", None)
    cases = [
        lambda a, b, x: function(a, b, **options),
        lambda a, b, x: function(a, x, **options),
        lambda a, b, x: function(a, torch.tensor(x), **options),
        lambda a, b, x: function(a, b, **options, out=wide()),
    ]
    return cases + [lambda a, b, x: method(a, b, **options)] * (method is not None)


def unary(name):
    return [lambda a, b, x: getattr(a, name)(), lambda a, b, x: getattr(a, f"{name}_")()]


def along(name, *arguments):
    return [
        lambda a, b, x: getattr(a, name)(*arguments, 0),
        lambda a, b, x: getattr(a, name)(*arguments, -1),
    ]


def whole(name):
    return [lambda a, b, x: getattr(a, name)()]


def sums(name):
    dtypes = (
        None,
        torch.int8,
        torch.long,
        torch.bool,
        torch.float16,
        torch.bfloat16,
        torch.float32,
    )
    cases = [lambda a, b, x, dtype=dtype: getattr(a, name)(-1, dtype=dtype) for dtype in dtypes]
    return [*cases, lambda a, b, x: getattr(torch, name)(a, 0, out=long())]


def scaled(name):
    function = getattr(torch, name)
    return [lambda a, b, x: function(a, b, alpha=x), lambda a, b, x: function(a, x, alpha=3)]


def with_default_double(call):
    torch.set_default_dtype(torch.float64)
    try:
        return call()
    finally:
        torch.set_default_dtype(torch.float32)


CASES = {
    "clone": whole("clone"),
    "_to_copy": [lambda a, b, x: a.to(b.dtype), lambda a, b, x: a.to(torch.float8_e4m3fn)],
    "_unsafe_view": [lambda a, b, x: aten._unsafe_view(a, [a.numel()])],
    "repeat": [lambda a, b, x: a.repeat(2, 2)],
    "flip": along("flip"),
    "roll": along("roll", 1),
    "index": [lambda a, b, x: a[first(a)], lambda a, b, x: a[checkered(a)]],
    "index_select": [lambda a, b, x: a.index_select(0, first(a))],
    "gather": [lambda a, b, x: a.gather(0, torch.zeros(a.shape, dtype=torch.long))],
    "take": [lambda a, b, x: a.take(first(a))],
    "embedding": [lambda a, b, x: F.embedding(first(a), a)],
    "masked_select": [lambda a, b, x: a.masked_select(checkered(a))],
    "amax": along("amax"),
    "amin": along("amin"),
    "lift_fresh_copy": [lambda a, b, x: aten.lift_fresh_copy(a)],
    "upsample_nearest1d": [lambda a, b, x: F.interpolate(a[None], 5)],
    "upsample_nearest2d": [lambda a, b, x: F.interpolate(a[None, None], 5)],
    "_unique2": [lambda a, b, x: a.unique(return_inverse=True, return_counts=True)],
    "unique_dim": [lambda a, b, x: a.unique(dim=0, return_inverse=True, return_counts=True)],
    "unique_consecutive": [
        lambda a, b, x: a.unique_consecutive(return_inverse=True, return_counts=True)
    ],
    "cat": [lambda a, b, x: torch.cat([a, b]), lambda a, b, x: torch.cat([a, b[:0]])],
    "stack": [lambda a, b, x: torch.stack([a, b])],
    "where": [
        lambda a, b, x: torch.where(checkered(a), a, b),
        lambda a, b, x: torch.where(checkered(a), a, x),
    ],
    "masked_fill": [
        lambda a, b, x: a.masked_fill(checkered(a), x),
        lambda a, b, x: a.masked_fill_(checkered(a), torch.tensor(x)),
    ],
    "constant_pad_nd": [
        lambda a, b, x: F.pad(a, (1, -1), value=x),
        lambda a, b, x: aten.constant_pad_nd(a, [1, 1]),
    ],
    "tril": unary("tril"),
    "triu": unary("triu"),
    "masked_scatter": [lambda a, b, x: a.masked_scatter(checkered(a), b)],
    "scatter": [
        lambda a, b, x: a.scatter(0, checkered(a).long(), b),
        lambda a, b, x: a.scatter_(0, checkered(a).long(), x),
        lambda a, b, x: a.scatter(0, checkered(a).long(), x, reduce="add"),
    ],
    "index_put": [
        lambda a, b, x: a.index_put((first(a),), b[:1]),
        lambda a, b, x: a.index_put_((first(a),), b[:1], accumulate=True),
    ],
    "_index_put_impl": [
        lambda a, b, x: torch._index_put_impl_(a, (first(a),), b[:1]),
        lambda a, b, x: torch._index_put_impl_(a, (first(a),), b[:1], True),
    ],
    "index_copy": [lambda a, b, x: a.index_copy(0, first(a), b[:1])],
    "index_fill": [lambda a, b, x: a.index_fill(0, first(a), x)],
    "put": [
        lambda a, b, x: a.put(first(a), b.flatten()[:1]),
        lambda a, b, x: a.put_(first(a), b.flatten()[:1], accumulate=True),
    ],
    "slice_scatter": [lambda a, b, x: a.slice_scatter(b[:1], 0, 0, 1)],
    "select_scatter": [lambda a, b, x: a.select_scatter(b[0], 0, 0)],
    "copy": [lambda a, b, x: a.copy_(b)],
    "fill": [lambda a, b, x: a.fill_(x), lambda a, b, x: a.fill_(torch.tensor(x))],
    "full": [
        lambda a, b, x: torch.full((2,), x),
        lambda a, b, x: torch.full((2,), x, dtype=a.dtype),
    ],
    "full_like": [lambda a, b, x: torch.full_like(a, x)],
    "new_full": [lambda a, b, x: a.new_full((2,), x)],
    "zero": whole("zero_"),
    "zeros": [lambda a, b, x: torch.zeros(2, dtype=a.dtype)],
    "zeros_like": [lambda a, b, x: torch.zeros_like(a)],
    "new_zeros": [lambda a, b, x: a.new_zeros(2)],
    "ones": [lambda a, b, x: torch.ones(2, dtype=a.dtype)],
    "ones_like": [lambda a, b, x: torch.ones_like(a)],
    "new_ones": [lambda a, b, x: a.new_ones(2)],
    "add": forms("add") + scaled("add"),
    "sub": forms("sub") + scaled("sub"),
    "rsub": [lambda a, b, x: x - a, *scaled("rsub")],
    "mul": forms("mul"),
    "div": forms("div") + forms("div", rounding_mode="floor") + forms("div", rounding_mode="trunc"),
    "floor_divide": forms("floor_divide"),
    "remainder": [*forms("remainder"), lambda a, b, x: torch.remainder(x, a)],
    "fmod": forms("fmod"),
    "neg": unary("neg"),
    "abs": unary("abs"),
    "pow": [
        lambda a, b, x: a.pow(x),
        lambda a, b, x: a.pow_(3),
        lambda a, b, x: a.pow(0.5),
        lambda a, b, x: a.pow(1.7),
        lambda a, b, x: torch.pow(x, a),
    ],
    "clamp": [
        lambda a, b, x: a.clamp(x, 7),
        lambda a, b, x: a.clamp_(max=x),
        lambda a, b, x: a.clamp(b, torch.tensor(x)),
        lambda a, b, x: a.clamp(torch.tensor(x), b),
    ],
    "clamp_min": forms("clamp_min"),
    "clamp_max": forms("clamp_max"),
    "relu": unary("relu"),
    "floor": unary("floor"),
    "ceil": unary("ceil"),
    "round": [
        *unary("round"),
        lambda a, b, x: a.round(decimals=-1),
        lambda a, b, x: a.round(decimals=0),
    ],
    "trunc": unary("trunc"),
    "max": whole("max") + along("max"),
    "min": whole("min") + along("min"),
    "maximum": forms("maximum"),
    "minimum": forms("minimum"),
    "sort": [*along("sort"), lambda a, b, x: a.sort(stable=True, dim=0)],
    "topk": along("topk", 2),
    "kthvalue": along("kthvalue", 2),
    "median": whole("median") + along("median"),
    "mode": along("mode"),
    "cummax": along("cummax"),
    "cummin": along("cummin"),
    "argmax": whole("argmax") + along("argmax"),
    "argmin": whole("argmin") + along("argmin"),
    "repeat_interleave": [
        lambda a, b, x: torch.repeat_interleave(checkered(a).flatten().long() + 1)
    ],
    "multinomial": [
        lambda a, b, x: a.multinomial(2),
        lambda a, b, x: torch.ones(2, 3).multinomial(9, True),
    ],
    "max_pool2d_with_indices": [
        lambda a, b, x: F.max_pool2d(a[None], 2, padding=1, ceil_mode=True, return_indices=True),
        lambda a, b, x: F.max_pool2d(a[None], 2, padding=1, dilation=3, return_indices=True),
    ],
    "max_pool3d_with_indices": [
        lambda a, b, x: F.max_pool3d(a[None, None], 2, padding=1, return_indices=True)
    ],
    "adaptive_max_pool2d": [lambda a, b, x: F.adaptive_max_pool2d(a[None], 3, return_indices=True)],
    "adaptive_max_pool3d": [
        lambda a, b, x: F.adaptive_max_pool3d(a[None, None], 3, return_indices=True)
    ],
    "bucketize": [
        lambda a, b, x: torch.bucketize(a, b.flatten(), right=True),
        lambda a, b, x: torch.bucketize(x, b.flatten()),
    ],
    "searchsorted": [
        lambda a, b, x: torch.searchsorted(a, b),
        lambda a, b, x: torch.searchsorted(a.flatten(), x),
    ],
    "nonzero": whole("nonzero"),
    "sum": [*sums("sum"), *whole("sum"), lambda a, b, x: a.sum((0, 1)), lambda a, b, x: a.sum([])],
    "cumsum": [*sums("cumsum"), *along("cumsum_"), lambda a, b, x: a.flatten().cumsum(0)],
    "count_nonzero": whole("count_nonzero") + along("count_nonzero"),
    "histc": [lambda a, b, x: a.histc(3), lambda a, b, x: a.histc(2, 0, 7)],
    "bincount": [
        lambda a, b, x: checkered(a).flatten().long().bincount(),
        lambda a, b, x: checkered(a).flatten().long().bincount(b.flatten()),
    ],
    **{
        name: forms(name)
        for name in ("lt", "le", "gt", "ge", "eq", "ne", "logical_and", "logical_or")
    },
    "isnan": whole("isnan"),
    "isinf": whole("isinf"),
    "any": whole("any") + along("any"),
    "all": whole("all") + along("all"),
    "logical_not": unary("logical_not"),
    "bitwise_and": [*forms("bitwise_and"), lambda a, b, x: torch.bitwise_and(x, a)],
    "bitwise_or": [*forms("bitwise_or"), lambda a, b, x: torch.bitwise_or(x, a)],
    "bitwise_not": unary("bitwise_not"),
    "rand": [
        lambda a, b, x: torch.rand(2000, dtype=a.dtype),
        lambda a, b, x: torch.rand(2000, out=a.new_empty(0)),
        lambda a, b, x: with_default_double(lambda: torch.rand(9)),
    ],
    "rand_like": [
        lambda a, b, x: torch.rand_like(a),
        lambda a, b, x: torch.rand_like(a, dtype=b.dtype),
    ],
    "uniform": [
        lambda a, b, x: a.uniform_(),
        lambda a, b, x: a.new_empty(2000).uniform_(x, x + 0.3),
        lambda a, b, x: a.new_empty(2000).uniform_(-7.1, x),
    ],
    "randint": [
        lambda a, b, x: torch.randint(x, (99,), dtype=a.dtype),
        lambda a, b, x: torch.randint(x, x + 3, (99,), dtype=a.dtype),
    ],
    "randint_like": [
        lambda a, b, x: torch.randint_like(a, x),
        lambda a, b, x: torch.randint_like(a, x, x + 3),
    ],
    "random": [
        lambda a, b, x: a.random_(x),
        lambda a, b, x: a.random_(x, x + 3),
        lambda a, b, x: a.random_(x, None),
    ],
    "randperm": [lambda a, b, x: torch.randperm(a.numel(), dtype=a.dtype)],
    "bernoulli": [lambda a, b, x: a.bernoulli_(), lambda a, b, x: a.bernoulli()],
}
