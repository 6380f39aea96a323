"""The table of batch features."""

import math

import numpy as np
import torch
from torch.utils.data import DataLoader

import replay
from replay.analysis.features import EACH, Feature, call_features, fetch_features
from replay.store.capture import open_capture
from tests.models import Custom


def named(features):
    return {
        feature.name: value for feature, value in features.items() if feature.measure != "present"
    }


def test_tensors_arrays_lists_and_numbers_have_features(record, folder):
    given = {
        "ids": torch.tensor([[3, 9, 4]]),
        "array": np.array([0.5, math.nan, -math.inf], "float32"),
        "ragged": [[1, 2], [7, 0, 5]],
        "height": 20,
        "nothing": None,
    }
    record(lambda: Custom(lambda self, x: x["ids"])(given))
    features = call_features(open_capture([folder]).batches[0].calls[0])
    assert named(features) == {
        **{"x.ids.size(0)": 1, "x.ids.size(1)": 3, "x.ids.lowest": 3, "x.ids.highest": 9},
        **{"x.array.size(0)": 3, "x.array.lowest": -math.inf, "x.array.highest": 0.5},
        **{
            "x.ragged.size(0)": 2,
            "x.ragged[*].size(0)": 3,
            "x.ragged[*].lowest": 0,
            "x.ragged[*].highest": 7,
        },
        **{"x.height.lowest": 20, "x.height.highest": 20},
    }
    assert Feature(("x", "height"), "present") in features
    assert Feature(("x", "nothing"), "present") not in features


def test_a_list_with_an_item_for_each_sample_has_one_path_and_a_pair_has_two(record, folder):
    rows = [(torch.zeros(3, side), torch.tensor([side])) for side in (4, 11, 6)]
    loader = DataLoader(rows, batch_size=3, collate_fn=lambda samples: tuple(zip(*samples)))
    record(lambda: [Custom(lambda self, x: x[0])(images) for images, _ in loader])
    features = fetch_features(open_capture([folder]).batches[0].fetches[0])
    width = Feature((0, EACH), "size", 1)
    assert (width.name, features[width]) == ("batch[0][*].size(1)", 11)
    assert width.covers((0, 2)) and not width.covers((1, 2))
    assert named(features)["batch[1][*].highest"] == 11


def test_crash_batches_has_a_column_for_each_feature(record, folder):
    rows = [{"ids": torch.arange(3), "image": torch.ones(2)}, {"ids": torch.arange(5)}]
    model = Custom(lambda self, x: x)
    record(lambda: [model(batch["ids"]) for batch in DataLoader(rows)])
    batches = replay.load(folder).batches
    assert list(batches.columns[:4]) == ["rank", "step", "global_step", "phase"]
    assert list(batches["ids.size(1)"]) == [3, 5] and list(batches["x.highest"]) == [2, 4]
    assert list(batches["image.present"]) == [True, False]
    assert batches["image.size(1)"].dtype == "Int64" and batches["image.size(1)"].isna()[1]
