"""The live objects behind the guest interface: runs, contexts and served models."""
