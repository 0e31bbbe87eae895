"""What a model is asked in training: the user's prompts, or those that it writes itself."""
