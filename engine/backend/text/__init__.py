"""Text and tokens: the tokenizer, chat templates and grammars."""
