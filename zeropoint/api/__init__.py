"""The public model classes: each joins a network to its files, its tokenizer and training."""
