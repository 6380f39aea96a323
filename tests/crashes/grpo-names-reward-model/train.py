"""GRPO with a reward model of 32 positions. Prompts 5, 13 and 20 are longer than that; the policy takes 512."""
import sys
import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2ForSequenceClassification, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from trl import GRPOConfig, GRPOTrainer

torch.manual_seed(0)
words = ["<pad>", "<eos>"] + [f"w{i}" for i in range(30)]
core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="<pad>"))
core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
def tokenizer(): return PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<eos>")
long = {} if "--fixed" in sys.argv else {5: 40, 13: 50, 20: 60}
data = Dataset.from_dict({"prompt": [" ".join(words[2 + (i + j) % 30] for j in range(long.get(i, 5))) + " " for i in range(24)]})
policy = LlamaForCausalLM(LlamaConfig(vocab_size=32, hidden_size=8, intermediate_size=8, num_hidden_layers=1,
                                      num_attention_heads=1, max_position_embeddings=512, pad_token_id=0, eos_token_id=1))
judge = GPT2ForSequenceClassification(GPT2Config(vocab_size=32, n_embd=8, n_layer=1, n_head=1, n_positions=32, num_labels=1,
                                                 pad_token_id=0, bos_token_id=1, eos_token_id=1))
args = GRPOConfig("out", use_cpu=True, bf16=False, report_to="none", save_strategy="no", per_device_train_batch_size=4, num_generations=2,
                  max_completion_length=2, num_train_epochs=1, shuffle_dataset=False, gradient_checkpointing=False, disable_tqdm=True)
GRPOTrainer(policy, reward_funcs=judge, args=args, train_dataset=data, processing_class=tokenizer(), reward_processing_classes=tokenizer()).train()
