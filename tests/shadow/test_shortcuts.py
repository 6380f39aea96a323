"""What a replay leaves out, or takes from a cache, changes no verdict."""

import itertools
import random

import pytest
import torch

from replay.shadow.engine import shapes
from replay.shadow.engine.shapes import TensorMeta
from replay.shadow.trees import map_leaves
from tests.models import Custom

aten = torch.ops.aten
SIDE = 160  # its square is large enough to be spared


def mask_of(x):
    positions = torch.arange(SIDE)
    return (positions[:, None] >= positions) & (x >= 0)


@pytest.mark.parametrize(
    "index_of",
    [
        lambda self, mask: mask.sum(-1),
        lambda self, mask: mask[-1].long().cumsum(0),
        lambda self, mask: mask.nonzero()[:, 1],
        lambda self, mask: torch.tensor(mask.sum(-1).tolist()),
        lambda self, mask: torch.tensor(int(mask[-1].sum())),
        lambda self, mask: torch.tensor(9 if mask[-1, 5] else 0),
        lambda self, mask: torch.zeros(SIDE, SIDE).add_(mask).sum(-1).long(),
        lambda self, mask: torch.where(mask, 1.0, 0.0).sum(-1).long(),
        lambda self, mask: torch.arange(SIDE)[mask[-1]],
    ],
)
def test_a_large_mask_that_leads_to_an_index_is_computed(record, investigate, index_of):
    model = Custom(lambda self, x: self.table(index_of(self, mask_of(x))))
    record(lambda: [model(torch.where(torch.arange(SIDE) < real, 0, -1)) for real in (3, 6)])
    verdicts = investigate().verdicts
    assert [verdict.status for verdict in verdicts] == ["clean", "fails"]
    assert not any(outcome.branches for verdict in verdicts for outcome in verdict.outcomes)


def test_a_mask_that_only_meets_the_weights_leaves_nothing_undecided(record, investigate):
    def body(self, x):
        scores = self.router(torch.ones(6))[0] + ((x[:, None] >= x) & (x >= 0)).float()[:2, :4]
        return self.table(scores.argmax(-1))

    model = Custom(body)
    record(lambda: model(torch.arange(SIDE)))
    assert investigate().report()["verdict"] == "not-reproduced"


def laid_out(sizes, order, dtype):
    return torch.empty([sizes[dim] for dim in order], dtype=dtype).permute(
        [order.index(d) for d in range(len(order))]
    )


def calls(draw):
    a, b, c = (draw.choice((1, 2, 3, 5, 8)) for _ in range(3))
    order, other = (draw.choice(list(itertools.permutations(range(3)))) for _ in range(2))
    x, y = laid_out((a, b, c), order, torch.float32), laid_out((a, b, c), other, torch.bfloat16)
    yield aten.add.Tensor, (x, y)
    yield aten.mul.Tensor, (x[:, :1].expand(a, b, c), y[0])
    yield aten.mul.Tensor, (x[..., ::2], 2)
    yield aten.lt.Tensor, (x, torch.empty(draw.choice((c, 3))))
    yield aten.clone.default, (x,)
    yield aten.mean.dim, (x, [draw.randrange(3)], True)
    yield aten.bmm.default, (x, torch.empty(a, draw.choice((c, 2)), 7))
    yield aten.cat.default, ([x, x[:, :1], torch.empty(0)], draw.choice((1, -1)))
    yield aten._softmax.default, (x, 1, False)


def result_of(predict, op, args):
    """The stride of a dimension of one element means nothing."""
    try:
        metas = predict(op, args, {})
    except (RuntimeError, AssertionError):
        return "refused"
    return map_leaves(
        lambda m: (m.shape, m.dtype, [s for s, n in zip(m.stride, m.shape) if n > 1]),
        metas,
        TensorMeta,
    )


def test_cached_shapes_are_those_of_the_meta_kernels():
    draw = random.Random(0)
    results = []
    for _ in range(250):
        for op, args in calls(draw):
            results.append(result_of(shapes.predict, op, args))
            assert results[-1] == result_of(shapes._on_meta, op, args), (op, args)
    assert 50 < results.count("refused") < 1000


def by_gradients(self, x):
    hidden = self.router(x)
    return self.table(
        torch.tensor(4 if torch.is_grad_enabled() and (hidden + 1).requires_grad else 0)
    )


@pytest.mark.parametrize(("enabled", "trained"), [(True, True), (True, False), (False, True)])
def test_code_that_asks_about_gradients_takes_the_jobs_path(report_of, enabled, trained):
    model = Custom(by_gradients)
    model.router.requires_grad_(trained)
    with torch.set_grad_enabled(enabled):
        report = report_of(lambda: model(torch.ones(5, 6)))
    assert report["verdict"] == ("reproduced" if enabled and trained else "not-reproduced")
