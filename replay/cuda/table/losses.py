"""Losses, whose targets are classes or probabilities."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..limit import Limit
from .entry import Limits, Rule, index_into, ones

if TYPE_CHECKING:
    from torch import Tensor


def _classes(scores: Tensor, dim: int) -> int:
    return scores.shape[dim] if scores.dim() else 1


def _nll_loss(self: Tensor, target: Tensor, ignore_index: int | None = None, **_: object) -> Limits:
    is_batched = self.dim() > 1
    if is_batched and target.shape[:1] != self.shape[:1]:
        return  # an ordinary error on the host
    classes = _classes(self, 1 if is_batched else 0)
    yield from index_into(classes, "target", target, ignore=ignore_index)


def _multi_margin_loss(self: Tensor, target: Tensor, **_: object) -> Limits:
    if self.numel():  # the host refuses scores without classes
        yield from _nll_loss(self, target)


def _multilabel_margin_loss(self: Tensor, target: Tensor, **_: object) -> Limits:
    def labels_read(labels: Tensor) -> Tensor:
        """A row ends at its first negative label."""
        return labels.masked_fill((labels < 0).cumsum(-1) > 0, 0)

    if self.numel() and not target.is_floating_point():
        classes = _classes(self, -1)
        yield Limit(
            "index", "target", target, 0, classes - 1, classes, derive=labels_read, unchecked=True
        )


def _ctc_loss(
    log_probs: Tensor, targets: Tensor, target_lengths: Tensor | list[int], **_: object
) -> Limits:
    def without_padding(labels: Tensor) -> Tensor:
        places = labels.new_ones(labels.shape[-1]).cumsum(0)  # from 1
        if isinstance(target_lengths, (list, tuple)):
            lengths = places.new_tensor(target_lengths, device="cpu")
        else:
            lengths = target_lengths
        # A blocking upload would wait for the device.
        lengths = lengths.to(labels.device, non_blocking=not labels.is_cpu)
        used = lengths.sum() if labels.dim() == 1 else lengths[:, None]
        return labels.masked_fill(places > used, 0)

    if log_probs.numel() and not targets.is_floating_point():
        classes = _classes(log_probs, -1)
        yield Limit(
            "index",
            "targets",
            targets,
            low=0,
            high=classes - 1,
            bound=classes,
            derive=without_padding,
            holds_tensors=True,
            unchecked=True,
        )


def _binary_cross_entropy(self: Tensor, target: Tensor, **_: object) -> Limits:
    yield Limit("probability", "input", self, 0, 1)
    yield Limit("probability", "target", target, 0, 1)


_SCORES = ones("1, bound") + ".expand(operand.numel(), bound)"

_UNCHECKED = "CUDA does not check: a warning, or the fault after an illegal memory access."
RULES = (
    Rule(
        "nll_loss",
        {"nll_loss_forward nll_loss2d_forward": _nll_loss},
        source="cuda/Loss.cu cuda/NLLLoss2d.cu",
        valid="0..classes-1, or `ignore_index`. Cross entropy uses it.",
        example=f"F.nll_loss({_SCORES}, operand.flatten(), ignore_index=ignore_index)",
        compiled_wraps_before=(2, 13),
        takes_class_labels=True,
    ),
    Rule(
        "multi_margin_loss",
        {"multi_margin_loss": _multi_margin_loss},
        source="cuda/MultiMarginLoss.cu",
        valid="0..classes-1",
        example=f"F.multi_margin_loss({_SCORES}, operand.flatten())",
        takes_class_labels=True,
    ),
    Rule(
        "multilabel_margin_loss",
        {"multilabel_margin_loss_forward": _multilabel_margin_loss},
        source="cuda/MultiLabelMarginCriterion.cu",
        valid="Below the number of classes, up to a row's first negative label. " + _UNCHECKED,
        takes_class_labels=True,
    ),
    Rule(
        "ctc_loss",
        {"_ctc_loss": _ctc_loss},
        source="cuda/LossCTC.cu",
        valid="0..classes-1, up to each target's length. " + _UNCHECKED,
        takes_class_labels=True,
    ),
    Rule(
        "binary_cross_entropy",
        {"binary_cross_entropy": _binary_cross_entropy},
        source="cuda/Loss.cu",
        valid="Input and target in 0..1, and not NaN",
        example_by_operand={
            "input": "F.binary_cross_entropy(operand, torch.zeros_like(operand))",
            "target": "F.binary_cross_entropy(torch.full_like(operand, 0.5), operand)",
        },
        compiled="unchecked",
        needs_recording=True,
    ),
)
