"""Orders work by queue, dependency and priority, and forms batches. It has no tensor code."""
