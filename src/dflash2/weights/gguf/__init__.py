"""GGUF, the file format of llama.cpp, shown to the rest of dflash2 as if it were a transformers checkpoint."""
