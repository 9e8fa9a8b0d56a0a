"""LoRA adapters: their weights, their training, and their files."""
