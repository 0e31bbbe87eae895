"""Who holds which KV cache, and how much memory all of them may take."""
