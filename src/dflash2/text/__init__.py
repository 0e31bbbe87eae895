"""The tokenizer, the chat template and incremental detokenization."""
