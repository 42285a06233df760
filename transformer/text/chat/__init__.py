"""Chat templates and instructions, which turn a source or a conversation into a prompt."""
