"""What transformers' conventions say about a model. Nothing here imports transformers or torch."""

from __future__ import annotations

import contextlib
import re
from typing import Any

# The library's exact argument names.
TOKEN_ARGUMENTS = ("input_ids", "decoder_input_ids")
POSITION_ARGUMENTS = ("position_ids", "decoder_position_ids", "cache_position")
TOKEN_TYPE_ARGUMENTS = ("token_type_ids",)
LABEL_ARGUMENTS = (
    "labels",
    "class_labels",
    "start_positions",
    "end_positions",
    "next_sentence_label",
)
CACHE_ARGUMENTS = {"past_key_values", "past_key_value", "past", "mems", "kv_cache", "cache_params"}
BATCH_FIRST_ARGUMENTS = ("input_ids", "attention_mask")

# Keys of a config.
TOKEN_SETTINGS = ("decoder_start_token_id", "pad_token_id", "eos_token_id", "bos_token_id")
POSITION_SETTINGS = ("max_position_embeddings", "n_positions")

# How its models show, among a model's classes.
MODELS_PACKAGE = "transformers.models."
WHOLE_MODEL = re.compile(r"Model$|For[A-Z]")  # as opposed to a layer

# How PEFT shows in a model.
ADAPTER_PACKAGE = "peft."
ADAPTER_PREFIX = "base_model.model."


def is_cache_argument(name: object, class_name: str) -> bool:
    return name in CACHE_ARGUMENTS or class_name.endswith("Cache")


def input_tables(modules: dict[str, Any]) -> frozenset[str]:
    """Return the names of the modules that the model, or a part, gives as its table of tokens."""
    tables = set()
    for module in modules.values():
        if hasattr(type(module), "get_input_embeddings"):
            with contextlib.suppress(Exception):  # parts without a table raise
                tables.add(id(module.get_input_embeddings()))
    return frozenset(name for name, module in modules.items() if id(module) in tables)
