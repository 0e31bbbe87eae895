"""The parameters that some makers' drafters store in another form than ours: joined, split, or in a file apart."""

import re
import zipfile
from collections.abc import Collection
from pathlib import Path

import torch
from torch import Tensor

from dflash2.errors import DFlash2Error
from dflash2.models.family import Source
from dflash2.speculation.drafter.config import DrafterConfig

MASK_EMBEDDING_FILE = "mask_embedding.pt"

_PROJECTION = re.compile(r"(.*\.self_attn)\.([qkv])_proj\.(weight|bias)")
_STORAGES = {b"BFloat16Storage": torch.bfloat16, b"HalfStorage": torch.float16, b"FloatStorage": torch.float32}
_MAX_INDEX_BYTES = 1 << 16


def source_of(name: str, config: DrafterConfig, stored: Collection[str]) -> Source:
    """The tensors that the drafter's parameter `name` is made from."""
    if name == "tap_norms.weight":
        names = [f"aux_hidden_norms.{tap}.weight" for tap in range(len(config.taps))]
        return Source(names, lambda shape: shape[1:], lambda *norms: torch.stack(norms))
    if (match := _PROJECTION.fullmatch(name)) and (fused := f"{match[1]}.qkv_proj.{match[3]}") in stored:
        attention = config.attention
        q, kv = (heads * attention.head_dim for heads in (attention.num_heads, attention.num_kv_heads))
        rows = {"q": slice(q), "k": slice(q, q + kv), "v": slice(q + kv, None)}[match[2]]
        return Source([fused], lambda shape: (q + 2 * kv, *shape[1:]), lambda whole: whole[rows])
    return Source([name.replace("attn.gate_proj", "attn.g_proj").replace("attn.sinks", "attn.attention_sink_bias")])


def read_mask_embedding(path: Path, width: int) -> Tensor:
    """`torch.save` zips a pickle and each tensor's raw bytes. The pickle is searched, and never loaded."""
    try:
        with zipfile.ZipFile(path) as archive:
            (index,) = (each for each in archive.infolist() if each.filename.endswith("/data.pkl"))
            (data,) = (each for each in archive.infolist() if re.search(r"/data/\d+$", each.filename))
            with archive.open(index) as file:
                described = file.read(_MAX_INDEX_BYTES)
            (dtype,) = (dtype for marker, dtype in _STORAGES.items() if marker in described)
            if data.file_size == width * dtype.itemsize:
                return torch.frombuffer(bytearray(archive.read(data)), dtype=dtype)
    except (ValueError, zipfile.BadZipFile):
        pass
    raise DFlash2Error(f"{path} must hold just one tensor, of {width} floats. Fetch or copy the drafter again.")
