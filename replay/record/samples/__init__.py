"""Where a batch came from: its loader, its samples and its tokenizer."""
