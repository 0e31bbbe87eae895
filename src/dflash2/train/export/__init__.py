"""A drafter in the authors' layout, for vLLM, SGLang, llama.cpp, TensorRT-LLM and oMLX."""
