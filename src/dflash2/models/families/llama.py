"""Llama, and the many models that are saved as one, such as SmolLM2."""

from dflash2.models.family import Family, Published
from dflash2.models.gguf.layout import GgufLayout


class Llama(Family):
    model_type = "llama"
    published = (Published("meta-llama/Llama-3.1-8B-Instruct", "z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat", 4096),)
    vocab_sizes = (128_256,)


class LlamaGguf(GgufLayout):
    architecture = model_type = "llama"
    interleaves_rope = True
