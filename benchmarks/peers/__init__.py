"""What we are measured against, each with its best settings."""
