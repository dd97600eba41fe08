"""Step and phase timing for PyTorch, Lightning and Transformers."""
