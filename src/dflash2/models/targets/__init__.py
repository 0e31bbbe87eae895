"""The two ways to run a target: our own decoder, and transformers."""
