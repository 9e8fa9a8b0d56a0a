"""The live objects behind the guest interfaces: runs, contexts, queues and served models."""
