"""The chat, which takes the editor's place in the Chat layout."""
