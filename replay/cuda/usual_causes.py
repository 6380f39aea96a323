"""Why jobs assert, each with a check and a fix that need no capture.

`kernels.py` says which suit which kernel.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class UsualCause(Mapping[str, "str | None"]):
    """A possible cause. It also reads as its JSON does: `cause["id"]`."""

    id: str
    summary: str
    check: str  # one line of code, to run before the op
    fix: str
    evidence: str | None = None  # what in the log speaks for it

    def __getitem__(self, key: str) -> str | None:
        return vars(self)[key]

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))


TOKEN = UsualCause(
    "token-outside-vocab",
    "A token id is outside the embedding table: tokens were added without resizing, "
    "or the tokenizer belongs to another model.",
    "assert 0 <= input_ids.min() and input_ids.max() < embedding.num_embeddings",
    "Use the model's own tokenizer, and pad with a token that it has. For added tokens, "
    "grow the table before any LoRA wrapping: model.resize_token_embeddings(len(tokenizer)).",
)
LENGTH = UsualCause(
    "sequence-too-long",
    "A sequence is longer than the model's table of positions.",
    # RoBERTa and its kin start their positions after the padding index.
    "assert input_ids.shape[-1] + max_new_tokens <= model.config.max_position_embeddings - max("
    '(m.padding_idx + 1 for n, m in model.named_modules() if "position" in n and getattr(m, '
    '"padding_idx", None)), '
    "default=0)  # max_new_tokens is 0 in training",
    "Tokenize with truncation=True and a max_length that leaves room for any generated tokens. "
    "RoBERTa-like models hold 2 fewer than their config says.",
)
# Where positions index a cache, that may be shorter than the config says.
CACHE_CHECK = (
    "assert position_ids.max() < cache.size(dim)  # the rotary or key-value cache that is indexed"
)
TOKEN_TYPE = UsualCause(
    "token-type-outside-range",
    "A token type id is outside the model's table of types.",
    "assert 0 <= token_type_ids.min() and token_type_ids.max() < model.config.type_vocab_size",
    "For a model with one type, tokenize with return_token_type_ids=False.",
)
LABEL = UsualCause(
    "label-outside-classes",
    "A label is outside 0..classes-1: labels start at 1, the head has too few outputs, "
    "or -1 or 255 is not the ignore_index.",
    "assert ((labels == ignore_index) | ((labels >= 0) & (labels < num_classes))).all()"
    "  # num_classes as the logits have it",
    "Number the classes from 0 and give the head one output for each, "
    "or pass the filler label as ignore_index.",
)
IGNORE_LABEL = UsualCause(
    "ignore-label-as-index",
    "An ignore label such as -100, -1 or 255 is used as an index.",
    "assert not (index == ignore_label).any()",
    "Index with index.masked_fill(index == ignore_label, 0), "
    "then mask those places out of the result.",
)
INDEX = UsualCause(
    "index-outside-range",
    "An index is outside the dimension that it selects from.",
    "assert 0 <= index.min() and index.max() < tensor.size(dim)",
    "Size the table by the largest id plus one, not by the number of ids, "
    "or renumber the ids from 0.",
)
NON_FINITE = UsualCause(
    "non-finite-values",
    "NaN or infinity reached the op, often after fp16 overflow or a diverging loss.",
    "assert probabilities.isfinite().all()",
    "Use bfloat16 or float32 in place of float16. In training, "
    "lower the learning rate and check the inputs for NaN.",
)
PROBABILITY = UsualCause(
    "probability-outside-range",
    "A probability is outside its range, as when logits are passed in its place.",
    "assert 0 <= probabilities.min() and probabilities.max() <= 1",
    "Apply sigmoid or softmax first. For a binary loss, pass the logits to BCEWithLogitsLoss.",
)
NEGATIVE_WEIGHT = UsualCause(
    "probability-outside-range",
    "A probability or a rate is negative, as when logits are passed in its place.",
    "assert (probabilities >= 0).all()",
    "Pass logits through softmax, or a rate through softplus, before sampling.",
)
ZERO_SUM = UsualCause(
    "probability-outside-range",
    "The probabilities of a row sum to zero: every choice was masked out, or they all underflowed.",
    "assert (probabilities.sum(-1) > 0).all()",
    "Leave each row at least one choice, and compute the probabilities in float32.",
)
BINARY_TARGET = UsualCause(
    "label-outside-classes",
    "A binary target is outside 0..1: a mask holds 255, or the labels are -1 and 1, or 1 and 2.",
    "assert 0 <= target.min() and target.max() <= 1",
    "Map the targets to 0 and 1, and mask ignored places out of the loss.",
)
PLACEHOLDERS = UsualCause(
    "count-mismatch",
    "The mask selects more places than the source has elements, "
    "as when a prompt has more placeholder tokens than there are image features.",
    "assert mask.expand_as(tensor).sum() <= source.numel()",
    "Build the prompt with the model's own processor, with one placeholder for each image.",
)
OFFSETS = UsualCause(
    "count-mismatch",
    "The offsets decrease, or run past the end of the data that they divide.",
    "assert (offsets.diff() >= 0).all() and 0 <= offsets[0] and offsets[-1] <= len(data)",
    "Compute the offsets as a cumulative sum of the lengths, after any filtering or truncation.",
)
UNALIGNED_GROUP = UsualCause(
    "count-mismatch",
    "A group of a grouped matrix product does not span a multiple of 16 bytes.",
    "assert (offsets[:-1] * tensor.element_size() % 16 == 0).all()",
    "Pad each group to a multiple of 16 bytes: 8 elements in bfloat16, 16 in float8.",
)
PART_OF_A_BLOCK = UsualCause(
    "count-mismatch",
    "A group of a grouped matrix product does not span whole blocks of its scales.",
    "assert (offsets % block_size == 0).all()",
    "Pad each group to a multiple of the block size: 32 for mxfp8, 16 for nvfp4.",
)
NAN_IN_A_COLLECTIVE = UsualCause(
    "non-finite-values",
    "A collective got NaN, most often in the gradients, "
    "and TORCH_NCCL_NAN_CHECK=1 stops the job there.",
    "assert not any(p.grad.isnan().any() for p in model.parameters() if p.grad is not None)",
    "Find what makes the loss or a gradient NaN on the rank that asserted: "
    "torch.autograd.set_detect_anomaly(True).",
)
REPEATS = UsualCause(
    "count-mismatch",
    "A repeat count is negative, or the counts do not add up to output_size.",
    "assert (repeats >= 0).all() and repeats.sum() == output_size",
    "Correct the counts, or leave output_size out.",
)
HUGE_LOGITS = UsualCause(
    "index-outside-range",
    "The logits have 2**31 elements or more, which overflows the kernel's own index. "
    "The labels may be valid.",
    "assert logits.numel() < 2**31",
    "Compute the loss over parts of the batch, or upgrade PyTorch.",
)
OWN_CHECK = UsualCause(
    "failed-check",
    "A check written in the model, an extension or another kernel failed. "
    "The condition says which.",
    "grep -rnF 'THE CONDITION' PATH_OF_THE_CODE",
    "Find the condition in the source, and correct the input that breaks it.",
)
HARDWARE = UsualCause(
    "faulty-hardware",
    "Rarely, a faulty GPU corrupts valid values. "
    "Suspect it only if the same batch passes on another GPU.",
    "nvidia-smi -q -d ECC,ROW_REMAPPER; sudo dmesg | grep Xid",
    "Run on another GPU, and report this one.",
)
ROCM_HARDWARE = UsualCause(HARDWARE.id, HARDWARE.summary, "sudo dmesg | grep amdgpu", HARDWARE.fix)

# For a log that does not name the op, commonest first.
COMMON = (LABEL, TOKEN, LENGTH, INDEX, NON_FINITE)
