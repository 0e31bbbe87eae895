"""From a conversation to a prompt and a grammar, and from generated text to reasoning, content and tool calls."""
