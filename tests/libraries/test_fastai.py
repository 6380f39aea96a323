"""fastai needs torchvision, which the test environment lacks.

These run wherever it is installed.
"""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import rows

load = pytest.importorskip("fastai.data.load")
SAMPLES = [(torch.full((4,), float(row)), 3 if row == 13 else row % 3) for row in range(22)]


def train(loader):
    model = nn.Linear(4, 3)
    return lambda: [F.cross_entropy(model(x), y) for x, y in loader]


@pytest.mark.parametrize("workers", [0, 2])
def test_the_rows_of_a_shuffled_loader(report_of, workers):
    loader = load.DataLoader(SAMPLES, bs=4, shuffle=True, num_workers=workers)
    loader.one_batch()
    assert rows(report_of(train(loader))) == [13]


def test_no_row_is_named_once_the_order_may_have_changed(report_of):
    loader = load.DataLoader(SAMPLES, bs=4, before_batch=lambda samples: samples[::-1])
    assert not any(rows(report_of(train(loader))))


def test_no_row_is_named_once_an_item_was_skipped(report_of):
    """Last, since the process names no row after it."""

    def skip_the_first(sample):
        if not sample[0].any():
            raise load.SkipItemException
        return sample

    assert not any(
        rows(
            report_of(
                train(load.DataLoader(SAMPLES, bs=4, after_item=skip_the_first, num_workers=2))
            )
        )
    )
