"""Small models and data for tests that run in the test's own process."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Lookup(nn.Module):
    def __init__(self, rows=50):
        super().__init__()
        self.embed, self.head = nn.Embedding(rows, 4), nn.Linear(4, 3)

    def forward(self, ids):
        return self.head(self.embed(ids))


class Custom(nn.Module):
    """A router, a table of 4 rows, and whatever forward pass a test needs."""

    def __init__(self, body):
        super().__init__()
        self.router, self.table, self.body = nn.Linear(6, 4), nn.Embedding(4, 6), body

    def forward(self, x):
        return self.body(self, x)


def token_rows(bad=(), count=24, length=6, value=50):
    ids = torch.randint(1, 50, (count, length), generator=torch.Generator().manual_seed(0))
    for row in bad:
        ids[row, 2] = value
    return ids


def token_loader(bad=(), **options):
    return DataLoader(TensorDataset(token_rows(bad)), batch_size=4, **options)


def train(model, loader):
    for (ids,) in loader:
        model(ids).sum().backward()


def llama(cls="LlamaForCausalLM", **settings):
    import transformers

    model_class = getattr(transformers, cls)
    sizes = {
        "vocab_size": 50,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    torch.manual_seed(0)
    return model_class(model_class.config_class(**{**sizes, **settings}))


def word_tokenizer(words=49):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(
        models.WordLevel({"<unk>": 0, **{f"w{n}": n + 1 for n in range(words)}}, unk_token="<unk>")
    )
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>", eos_token="w0")
