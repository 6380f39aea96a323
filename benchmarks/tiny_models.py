"""Shrink any transformers architecture until it runs in milliseconds, and make batches for it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto as auto

VOCABULARY, POSITIONS, CLASSES, LENGTH = 128, 64, 3, 16
_MAX_PARAMETERS = 8_000_000
_TASKS = {
    "seq2seq": auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "masked": auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "causal": auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "image": auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    "speech": auto.MODEL_FOR_CTC_MAPPING_NAMES,
}
_SIZES = {
    "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size": VOCABULARY,
    "max_position_embeddings n_positions max_seq_len": POSITIONS,
    "hidden_size d_model n_embd dim embedding_size emb_dim embed_dim word_embed_proj_dim": 32,
    "intermediate_size ffn_dim d_ff n_inner encoder_ffn_dim decoder_ffn_dim hidden_dim "
    "ffn_hidden_size d_inner": 32,
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size": 16,
    "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers "
    "num_decoder_layers": 2,
    "num_attention_heads n_head n_heads num_heads encoder_attention_heads "
    "decoder_attention_heads": 2,
    "num_key_value_heads num_kv_heads": 2,
    "head_dim d_kv d_head": 16,
    "rotary_dim qk_rope_head_dim qk_nope_head_dim v_head_dim kv_lora_rank q_lora_rank": 8,
    "num_experts num_local_experts n_routed_experts moe_num_experts": 4,
    "num_experts_per_tok moe_k": 2,
    "n_group topk_group first_k_dense_replace": 1,
    "image_size": 32,
    "patch_size": 8,
}
_SMALL = {name: size for names, size in _SIZES.items() for name in names.split()}


class TooLarge(Exception):
    pass


def architectures() -> dict[str, tuple[str, str]]:
    """By model type: the task and the class.

    A type counts once, under the first task that lists it.
    """
    found: dict[str, tuple[str, str]] = {}
    for task, classes in _TASKS.items():
        for model_type, name in classes.items():
            found.setdefault(model_type, (task, name if isinstance(name, str) else name[0]))
    return dict(sorted(found.items()))


def _shrunk(values: dict[str, Any]) -> dict[str, Any]:
    small = {name: size for name, size in _SMALL.items() if type(values.get(name)) is int}
    if "head_dim" in small and "qk_rope_head_dim" in small:
        small["head_dim"] = small["qk_rope_head_dim"]
    for name, value in values.items():
        if name.endswith("_token_id") and type(value) is int and value >= VOCABULARY:
            small[name] = 1
        elif name.endswith("layer_types") and isinstance(value, list):
            small[name] = [value[0], value[-1]]
    return small


def build(model_type: str) -> tuple[str, torch.nn.Module]:
    """Raises if this architecture does not survive shrinking."""
    task, name = architectures()[model_type]
    cls = getattr(transformers, name)
    defaults = cls.config_class().to_dict()
    settings = _shrunk(defaults) | ({"num_labels": CLASSES} if task == "image" else {})
    if task == "seq2seq" and defaults.get("decoder_start_token_id") is None:
        settings["decoder_start_token_id"] = 0
    config = cls.config_class(**settings)
    with torch.device("meta"):
        size = sum(parameter.numel() for parameter in cls(config).parameters())
    if size > _MAX_PARAMETERS:
        raise TooLarge(f"it still has {size} parameters")
    torch.manual_seed(0)
    return task, cls(config).train()


def batches(task: str, config: Any) -> Iterator[tuple[str, dict[str, torch.Tensor]]]:
    """A clean batch, then mutations of it.

    Some mutations are harmless to some models, which is the point.
    """
    draw = torch.Generator().manual_seed(0)

    def text(length: int) -> dict[str, torch.Tensor]:
        ids = torch.randint(4, VOCABULARY, (3, length), generator=draw)
        mask = torch.ones_like(ids)
        mask[1, -3:] = 0
        return {
            "input_ids": ids,
            "attention_mask": mask,
            "labels": ids.masked_fill(mask == 0, -100),
        }

    if task == "image":
        side = config.image_size if type(getattr(config, "image_size", None)) is int else 64
        clean = {
            "pixel_values": torch.randn(3, 3, side, side, generator=draw),
            "labels": torch.tensor([0, 2, 1]),
        }
    elif task == "speech":
        clean = {"input_values": torch.randn(3, 8000, generator=draw), "labels": text(4)["labels"]}
    else:
        clean = text(LENGTH)
    yield "clean", clean
    limit = CLASSES if task == "image" else VOCABULARY
    changes = [
        ("labels", limit),
        ("labels", -1),
        ("labels", -100),
        ("input_ids", limit),
        ("input_ids", -100),
    ]
    for name, value in (
        changes if task != "speech" else ()
    ):  # a bad CTC target can crash the CPU's kernel
        if name in clean:
            changed = clean[name].clone()
            changed.view(-1)[len(changed.view(-1)) // 2 + 1] = value
            yield f"{name}={value}", {**clean, name: changed}
    if "input_ids" in clean:
        yield "full length", text(POSITIONS)
        yield "too long", text(POSITIONS + 8)
