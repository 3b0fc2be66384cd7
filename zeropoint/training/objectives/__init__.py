"""What a model can learn: its examples, its loss and its scores."""
