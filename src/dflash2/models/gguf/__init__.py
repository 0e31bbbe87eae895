"""A GGUF file's metadata and tensors, translated back into the config and the weights of transformers."""
