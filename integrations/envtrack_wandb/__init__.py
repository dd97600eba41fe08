"""envtrack's Weights & Biases backend."""
