"""TRL's SFT or DPO trainer, where dataset row 9 holds a token that was added without resizing."""

import copy
import sys

import trl
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

backend = Tokenizer(models.WordLevel({f"w{n}": n for n in range(40)}, unk_token="w0"))
backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
tokenizer = PreTrainedTokenizerFast(
    tokenizer_object=backend, unk_token="w0", pad_token="w1", eos_token="w2"
)
tokenizer.add_tokens(["<new>"])
model = LlamaForCausalLM(
    LlamaConfig(
        vocab_size=40,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
)
prompts = [f"w{n + 10} w4 " + "w5 " * (n % 3) for n in range(16)]
answers = ["w6 <new> w7 " if n == 9 else "w6 w7 " for n in range(16)]
settings = {
    "output_dir": "out",
    "per_device_train_batch_size": 2,
    "use_cpu": True,
    "report_to": "none",
    "save_strategy": "no",
}
if sys.argv[1] == "sft":
    data = Dataset.from_dict(
        {"text": [prompt + answer for prompt, answer in zip(prompts, answers)]}
    )
    trl.SFTTrainer(
        model, trl.SFTConfig(**settings), train_dataset=data, processing_class=tokenizer
    ).train()
else:
    data = Dataset.from_dict({"prompt": prompts, "chosen": ["w8 w9 "] * 16, "rejected": answers})
    trl.DPOTrainer(
        model,
        copy.deepcopy(model),
        args=trl.DPOConfig(**settings),
        train_dataset=data,
        processing_class=tokenizer,
    ).train()
