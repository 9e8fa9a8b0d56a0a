"""Answers Anthropic's Messages API."""
