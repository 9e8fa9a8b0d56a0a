"""The user's chats: their trees of turns, their tokens, how they are stored, and how they are exported."""
