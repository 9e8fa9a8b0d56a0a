"""The plain text that the Text panel edits, continues and scores."""
