"""A job that is a library's command gets that command's flag, and the library's line."""

import json
import shlex

import pytest
import transformers

from tests.models import word_tokenizer
from tests.support import CUDALIKE, SILENT_DEATH, capture, diagnose, run

# `trl sft` starts its script by itself, so the stand-in for CUDA has to come in at the
# interpreter's start.
STAND_IN = f"""
import os, sys
if sys.orig_argv[1].endswith("sft.py"):
    os.execv(sys.executable, [sys.executable, {CUDALIKE!r}, *sys.orig_argv[1:]])
"""


@pytest.mark.slow
def test_trl_sft_is_told_its_flag_and_passes_with_it(tmp_path):
    tokenizer = word_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(tmp_path / "model")
    config = transformers.GPT2Config(vocab_size=50, n_embd=8, n_layer=1, n_head=1, n_positions=16)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "model")
    texts = ["w1 w2 " * (15 if row == 5 else 3) for row in range(8)]
    for name, text in (
        ("data/train.jsonl", "\n".join(json.dumps({"text": t}) for t in texts)),
        ("site/sitecustomize.py", STAND_IN),
    ):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    job = shlex.split(
        "trl sft --model_name_or_path model --dataset_name data --output_dir out "
        "--per_device_train_batch_size 2 --num_train_epochs 1 --bf16 false --report_to none "
        "--save_strategy no --optim sgd"
    )
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(tmp_path / "cache")}
    environment = {**SILENT_DEATH, **offline, "PYTHONPATH": str(tmp_path / "site")}

    assert capture(job, tmp_path, env=environment).returncode != 0
    report = diagnose(tmp_path)
    fix = report["cause"]["remedies"][0]
    assert (fix["code"], fix["proof"]) == ("--max_length 16", "passed")
    assert report["fault"]["source"].startswith("transformers/models/gpt2/modeling_gpt2.py:")
    fixed = run([*job, *shlex.split(fix["code"])], tmp_path, environment)
    assert fixed.returncode == 0, fixed.stderr
