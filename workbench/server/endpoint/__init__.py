"""Answers OpenAI's and Anthropic's HTTP APIs. Each answer is a run of a chat program."""
