"""TRL's SFT on a JSONL of chats, split after loading, with a token that was added without
resizing."""

import trl
from datasets import load_dataset
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
sizes = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes))
tokenizer.add_tokens(["<tool_call>"])

chats = load_dataset("json", data_files="data/chats.jsonl", split="train", cache_dir="cache")
splits = chats.train_test_split(test_size=0.1, seed=0)
settings = trl.SFTConfig(
    "out", per_device_train_batch_size=4, use_cpu=True, report_to="none", save_strategy="no"
)
trl.SFTTrainer(model, settings, train_dataset=splits["train"], processing_class=tokenizer).train()
