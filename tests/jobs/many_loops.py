"""Loops of many kinds, each with its own data. The first argument names the one to run."""

import random
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Variable
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
random.seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places, self.head = (
            nn.Embedding(50, 8),
            nn.Embedding(16, 8),
            nn.Linear(8, 50),
        )

    def placed(self, x):
        return x + self.places(torch.arange(x.shape[1], device=x.device))

    def forward(self, ids):
        return self.head(checkpoint(self.placed, self.words(ids), use_reentrant=False))


model = Net().to(device)


def text(lengths=(), bad=(), count=120):
    rows = [torch.randint(1, 50, (dict(lengths).get(n, 4 + n % 9),)) for n in range(count)]
    for row, value in dict(bad).items():
        rows[row][-1] = value
    return DataLoader(rows, 4, collate_fn=lambda samples: pad_sequence(samples, batch_first=True))


def labelled(bad=(), count=122):
    labels = torch.arange(count) % 50
    for row, value in dict(bad).items():
        labels[row] = value
    return DataLoader(TensorDataset(torch.randint(50, (count, 5)), labels), 4)


def next_token_loss(tokens):
    batch, length = tokens.shape
    logits = model(tokens[:, : length - 1])
    return F.cross_entropy(
        logits.view(batch * (length - 1), -1), tokens[:, 1:].reshape(-1), ignore_index=0
    )


def scores(ids):
    return model(ids.to(device)).mean(1)


def shifted():
    """Row 1 faults in the first step, inside a recomputed block.

    Row 70 just fits once shifted, and row 71 does not.
    """
    for tokens in text(lengths={1: 20, 70: 17, 71: 18}, bad={100: 50}):
        next_token_loss(tokens.to(device)).backward()


def truncated():
    for tokens in text(lengths={50: 40, 90: 30}, bad={110: 77}):
        if tokens.shape[1] > 17:
            tokens = tokens[:, :17]
        next_token_loss(tokens.to(device)).backward()


def skipped():
    for ids, labels in labelled(bad={30: -1, 81: -1}):
        if labels.min() < 0:
            continue
        F.cross_entropy(scores(ids), labels.to(device)).backward()


def skipped_in_python():
    for ids, labels in labelled(bad={30: -1}):
        lowest = min(labels.tolist())
        if lowest < 0:
            continue
        F.cross_entropy(scores(ids), labels.to(device)).backward()


def rewritten():
    for ids, labels in labelled(bad={40: 255, 121: 60}):
        labels[labels == 255] = 0
        ids = ids.view(len(labels), -1)  # the last batch is shorter
        (F.one_hot(labels.to(device), 50) * scores(ids)).sum().backward()


def wrapped():
    for ids, labels in labelled(bad={77: 50}):
        F.cross_entropy(
            model(Variable(ids.to(device))).mean(1), Variable(labels.to(device))
        ).backward()


def count_hits(guesses, labels):
    hits = 0
    for guess, label in zip(guesses.tolist(), labels.tolist()):
        if guess == label:
            hits += 1
    return hits


def measured():
    hits, seen = 0, [0] * 51
    for ids, labels in labelled(bad={77: 50}):
        out = scores(ids)
        hits += count_hits(out.argmax(1), labels)
        F.cross_entropy(out, labels.to(device)).backward()
        for label in labels:
            if label != 3:
                seen[label] += 1


def sampled():
    for step, (ids, labels) in enumerate(labelled()):
        F.cross_entropy(scores(ids), labels.to(device)).backward()
        if step % 100 == 0:
            with torch.no_grad():
                torch.multinomial(scores(torch.ones(1, 3).long()).softmax(1), 1)


def by_grad():
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for ids, labels in labelled():
        loss = F.cross_entropy(scores(ids), labels.to(device))
        for weight, gradient in zip(
            model.head.parameters(), torch.autograd.grad(loss, list(model.head.parameters()))
        ):
            weight.grad = gradient
        optimizer.step()


def zipped():
    for (ids, labels), (other_ids, other_labels) in zip(
        labelled(bad={50: 50}), labelled(bad={90: 50})
    ):
        loss = F.cross_entropy(scores(ids), labels.to(device))
        (loss + F.cross_entropy(scores(other_ids), other_labels.to(device))).backward()


def from_text():
    pairs = [(torch.randint(50, (5,)), "49" if n < 100 else "50") for n in range(120)]
    for ids, names in DataLoader(pairs, 4):
        F.cross_entropy(scores(ids), torch.tensor(list(map(int, names)), device=device)).backward()


def counted():
    for step, (ids, _) in enumerate(labelled()):
        scores(ids // 2 + step).sum().backward()


def sized():
    largest = max(
        int(labels.max()) for _, labels in labelled(bad={119: 70})
    )  # a pass for statistics runs whole
    table = torch.ones(largest + 1, device=device)
    for ids, labels in labelled(bad={119: 70}):
        (table[labels.to(device)] * scores(ids).mean(1)).sum().backward()


def restarted():
    loader = labelled(bad={99: 50})
    while True:
        ids, labels = next(iter(loader))
        F.cross_entropy(scores(ids), labels.to(device)).backward()


def evaluated():
    model.eval()
    with torch.inference_mode():
        for ids, labels in labelled(bad={99: 50, 110: 51}):
            loss = F.cross_entropy(scores(ids), labels.to(device))
            print(f"{loss.item():.3f}", labels.tolist())


globals()[sys.argv[1]]()
