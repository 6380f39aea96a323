"""The names that libraries give to a checkpoint's files."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path

WEIGHTS_FILE = re.compile(r"\.(safetensors|sft|pt|pth|bin|ckpt|pkl|pth\.tar|pt\.tar|ckpt\.tar)$")
# transformers and diffusers: `model.safetensors.index.json`, or with a variant `model.safetensors.index.fp16.json`.
INDEX_FILE = re.compile(r"\.index(\.\w+)?\.json$")
NUMBERED_SHARD = re.compile(r"-\d{5}-of-(\d{5,})")
# What Trainer and Accelerate save beside the weights.
TRAINING_STATE = re.compile(
    r"(optimizer|scheduler|sampler|scaler|rng_state|random_states|training_args|dl_state_dict)(_\d+)?(_rank\d+)?(\.|$)"
)
# Of copies that the sampled weights cannot tell apart, these are the least likely to be the model itself.
SECOND_COPY = re.compile(
    r"(?<![a-z])(ema|swa|best|ref|reference|target|teacher|old|optim[a-z]*)(?![a-z])", re.I
)

ADAPTER_FILE = re.compile(r"adapter_model\.")
_ADAPTER_CONFIG = "adapter_config.json"


def base_of_adapter(folder: Path) -> Path | None:
    """The folder of the model that a PEFT adapter was trained on, if that is on this machine. Nothing is fetched."""
    try:
        config = json.loads((folder / _ADAPTER_CONFIG).read_bytes())
        name, revision = config["base_model_name_or_path"], config.get("revision")
    except (OSError, ValueError, KeyError, TypeError):
        return None
    if not name or not isinstance(name, str):
        return None
    # A relative path starts at the job's working folder, which is usually above the adapter.
    for start in (*folder.resolve().parents, Path()):
        if os.path.isfile(start / name / "config.json"):
            return start / name
    return _in_hub_cache(name, revision)


def _in_hub_cache(name: str, revision: str | None) -> Path | None:
    try:
        from huggingface_hub import try_to_load_from_cache

        config = try_to_load_from_cache(name, "config.json", revision=revision)
    except (ImportError, OSError, ValueError, TypeError):
        return None
    return Path(config).parent if isinstance(config, str) else None
