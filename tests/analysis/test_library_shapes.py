"""Faults as vision and embedding libraries have them, in models small enough to need none of those
libraries.
"""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from replay.frameworks.libraries import is_installed
from replay.frameworks.option_names import class_count_argument, length_limit_setting
from tests.models import llama, token_rows, word_tokenizer
from tests.support import picked, rows

IMAGES = torch.ones(8, 4)


def labels_with(bad, at=5):
    return (torch.arange(8) % 3).index_fill(0, torch.tensor([at]), bad)


class OneStage(nn.Module):
    """It marks each matched anchor's class, as RetinaNet does."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 3)

    def forward(self, images, labels):
        targets = torch.zeros(100, 3)
        targets[torch.arange(len(labels)) + 70, labels] = 1
        return self.head(images)


def test_each_subscript_has_its_own_history(report_of):
    model, loader = OneStage(), DataLoader(TensorDataset(IMAGES, labels_with(3)), 4)
    report = report_of(lambda: [model(*batch) for batch in loader])
    assert report["cause"]["why_now"].endswith("stayed within 0..2.") and rows(report) == [5]


class TwoStage(nn.Module):
    """The weights match proposals to boxes, and a sampler drops those that are marked -1, as in
    Faster R-CNN.
    """

    def __init__(self):
        super().__init__()
        self.match, self.head = nn.Linear(4, 4), nn.Linear(4, 3)

    def forward(self, images, labels):
        quality, matched = self.match(images).max(1)
        wanted = labels[matched].masked_fill(quality < -1e9, -1)
        kept = torch.where(wanted >= 0)[0]
        return F.cross_entropy(self.head(images)[kept], wanted[kept])


def test_a_label_behind_a_sampler_is_the_first_suspect(report_of):
    model, loader = TwoStage(), DataLoader(TensorDataset(IMAGES, labels_with(3, at=1)), 4)
    report = report_of(lambda: [model(*batch) for batch in loader])
    first = report["suspects"][0]
    assert picked(first, "op step value") == ("nll_loss", 0, 3) and rows(first) == [1]


def test_labels_made_one_hot_by_hand_before_the_model_runs(report_of):
    model, loader = nn.Linear(4, 3), DataLoader(TensorDataset(IMAGES, labels_with(3)), 4)

    def mixup():
        for x, y in loader:
            soft = torch.zeros(4, 3).scatter_(1, y[:, None], 0.9)
            F.cross_entropy(model(x), soft)

    assert report_of(mixup)["cause"]["id"] == "label-outside-classes"


def test_a_convolutional_head_has_channels(report_of):
    model = nn.Conv2d(1, 3, 1)
    loader = DataLoader(
        TensorDataset(IMAGES.view(8, 1, 2, 2), labels_with(3).view(8, 1, 1).repeat(1, 2, 2)), 4
    )
    report = report_of(lambda: [F.cross_entropy(model(x), y) for x, y in loader])
    assert report["cause"]["remedies"][0]["code"] == "out_channels=4"


@pytest.mark.parametrize(
    ("root", "part", "argument"),
    [
        ("timm.models.resnet:ResNet", "torch.nn.modules.linear:Linear", "num_classes"),
        ("torch.nn.modules.container:Sequential", "fastai.layers:AdaptiveConcatPool2d", "n_out"),
        ("__main__:Net", "torchvision.models.resnet:ResNet", None),
    ],
)
def test_each_library_has_its_name_for_the_number_of_classes(root, part, argument):
    assert class_count_argument(root, [root, part]) == argument


def test_a_library_that_tokenizes_has_its_own_setting_for_the_length():
    classes = ["__main__:Loss", "sentence_transformers.base.modules.transformer:Transformer"]
    assert (length_limit_setting(classes), length_limit_setting(classes[:1])) == (
        "model.max_seq_length",
        None,
    )


class Reranker(nn.Module):
    """It tokenizes in its forward pass, as a CrossEncoder's loss does, so it cannot be replayed."""

    def __init__(self):
        super().__init__()
        self.tokenizer, self.embed, self.head = (
            word_tokenizer(),
            nn.Embedding(99, 4),
            nn.Linear(4, 3),
        )

    def forward(self, texts, labels):
        ids = self.tokenizer(list(texts), return_tensors="pt").input_ids
        return F.cross_entropy(self.head(self.embed(ids).mean(1)), labels)


def test_without_a_replay_a_label_beyond_the_last_layer_is_a_suspect_with_its_sample(report_of):
    model, loader = Reranker(), DataLoader([("w1 w2", label) for label in labels_with(3)], 4)
    report = report_of(lambda: [model(*batch) for batch in loader])
    first = report["suspects"][0]
    assert (
        report["verdict"] == "inconclusive"
        and "head, has 3 outputs" in first["why"]
        and rows(first) == [5]
    )


def test_the_resize_names_the_part_that_has_the_method(report_of):
    model = nn.Sequential(llama("BertModel"))
    code = report_of(lambda: model(token_rows(bad=[0])[:2]))["cause"]["remedies"][0]["code"]
    assert code.endswith("# on the BertModel inside, 0")


def test_a_package_in_a_target_folder_is_installed_and_the_script_beside_it_is_not(tmp_path):
    (tmp_path / "scikit_learn-1.0.dist-info").mkdir()
    (tmp_path / "scikit_learn-1.0.dist-info" / "RECORD").write_text(
        "sklearn/base.py,sha256=x,1\nsix.py,,\n"
    )
    assert is_installed(str(tmp_path / "sklearn" / "base.py"), "sklearn.base")
    assert is_installed(str(tmp_path / "six.py"), "six")
    assert not is_installed(str(tmp_path / "model.py"), "model")
    assert not is_installed(str(tmp_path / "train.py"), "__main__")
