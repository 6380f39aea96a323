"""The names under which libraries save a model's files, and wrappers and PEFT its parameters."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ..transformers_models import ADAPTER_PACKAGE

WEIGHTS_FILE = re.compile(r"\.(safetensors|sft|pt|pth|bin|ckpt|pkl|pth\.tar|pt\.tar|ckpt\.tar)$")
# transformers and diffusers: `model.safetensors.index.json`, or with a variant
# `model.safetensors.index.fp16.json`.
INDEX_FILE = re.compile(r"\.index(\.\w+)?\.json$")
NUMBERED_SHARD = re.compile(r"-\d{5}-of-(\d{5,})")
# What Trainer and Accelerate save beside the weights.
TRAINING_STATE = re.compile(
    r"(optimizer|scheduler|sampler|scaler|rng_state|random_states|training_args|dl_state_dict)"
    r"(_\d+)?(_rank\d+)?(\.|$)"
)
# Of copies that the sampled weights cannot tell apart, these are least likely the model itself.
SECOND_COPY = re.compile(
    r"(?<![a-z])(ema|swa|best|ref|reference|target|teacher|old|optim[a-z]*)(?![a-z])", re.I
)

ADAPTER_FILE = re.compile(r"adapter_model\.")
_ADAPTER_CONFIG = "adapter_config.json"


def base_of_adapter(folder: Path) -> Path | None:
    """Return the folder of the model that a PEFT adapter was trained on, if it is on this machine.

    Nothing is fetched.
    """
    try:
        config = json.loads((folder / _ADAPTER_CONFIG).read_bytes())
        name = config["base_model_name_or_path"]
    except (OSError, ValueError, KeyError, TypeError):
        return None
    if not name or not isinstance(name, str):
        return None
    # A relative path starts at the job's working folder, which is usually above the adapter.
    for start in (*folder.resolve().parents, Path()):
        if os.path.isfile(start / name / "config.json"):
            return start / name
    return _in_hub_cache(name, config.get("revision"))


def _in_hub_cache(name: str, revision: str | None) -> Path | None:
    try:
        from huggingface_hub import try_to_load_from_cache

        config = try_to_load_from_cache(name, "config.json", revision=revision)
    except (ImportError, OSError, ValueError, TypeError):
        return None
    return Path(config).parent if isinstance(config, str) else None


# Parts of a name that a wrapper adds: DDP, torch.compile, FSDP, activation checkpointing and
# Lightning, then PEFT.
_WRAPPING = {
    "module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module",
    "_forward_module", "_original_module",
    "base_layer", "original_module", "token_adapter",
}  # fmt: skip
_BY_ADAPTER = (":ModuleDict", ":ParameterDict", ":BufferDict")


def plain_name(name: str) -> str:
    """Return the name as it would read with no wrapper at any level."""
    *modules, last = name.split(".")
    return ".".join([*(part for part in modules if part not in _WRAPPING), last])


class AdapterTensor(NamedTuple):
    """A tensor of a PEFT adapter."""

    adapter: str
    saved_as: str  # PEFT leaves the adapter's name out of its files


def adapter_tensor(name: str, classes: Mapping[str, str]) -> AdapterTensor | None:
    """Return the PEFT adapter that a tensor belongs to, if any. ``classes`` go by module name."""
    parts = name.split(".")
    for at in range(1, len(parts)):
        owner = classes.get(".".join(parts[: at - 1]), "")
        holder = classes.get(".".join(parts[:at]), "")
        if owner.startswith(ADAPTER_PACKAGE) and holder.endswith(_BY_ADAPTER):
            return AdapterTensor(parts[at], _saved_as(parts, at, classes))
    return None


def _saved_as(parts: list[str], at: int, classes: Mapping[str, str]) -> str:
    *before, holder = parts[:at]
    after = parts[at + 1 :]
    if holder == "modules_to_save":
        return ".".join([*before, *after])
    if holder == "lora_magnitude_vector":
        return ".".join([*before, holder])
    # Other prompt encoders are saved by their output, which is none of their parameters.
    if classes.get(".".join(parts[: at + 1]), "").endswith(":PromptEmbedding"):
        return ".".join([*before, "prompt_embeddings"])
    return ".".join([*before, holder, *after])
