"""A drafter in the authors' layout, for vLLM, SGLang and llama.cpp."""
