"""What all runs share: programs, topics, checkpoints and the loaded models."""
