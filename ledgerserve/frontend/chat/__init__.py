"""Chat in no dialect: a conversation in; reasoning, content and tool calls out."""
