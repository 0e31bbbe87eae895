"""Which GGUF file is taken, which drafter it finds, and what is said about one that is wrong."""

import fnmatch
import io
import shutil
import struct
import subprocess
import sys
from types import SimpleNamespace

import gguf
import huggingface_hub
import numpy as np
import pytest
from helpers import gguf_files, gguf_fuzz, tiny
from helpers.loading import refused

from dflash2 import LLM, DFlash2Error, SamplingParams
from dflash2.loader.checkpoint import GgufCheckpoint, open_checkpoint
from dflash2.loader.model_files import ModelFiles
from dflash2.util import system
from dflash2.weights.gguf.header import MAX_ARRAY_ITEMS
from dflash2.weights.gguf.types import OTHER_TYPES, TYPES
from dflash2.weights.hub import locate


@pytest.fixture
def contents(saved):
    return gguf_files.of_model(saved("llama")[1])


def reply(model, **options):
    return LLM(model, strategy="plain", **options).generate("Hi", SamplingParams(6)).token_ids


def test_a_file_a_folder_a_tag_and_split_files_give_one_model(saved, contents, tmp_path):
    expected = reply(saved("llama")[1])
    path = contents.write(tmp_path / "one" / "tiny-F32.gguf")
    (path.parent / "mmproj-F32.gguf").touch()
    (path.parent / "config.json").write_text("{}")
    assert reply(path) == reply(path.parent) == reply(path.rename(path.with_name("no suffix"))) == expected
    refused("builtin backend only", path.with_name("no suffix"), backend="transformers")

    folder = tmp_path / "many"
    contents.write(folder / "tiny-F32.gguf", split_max_tensors=20, small_first_shard=True)
    parts = sorted(folder.iterdir())
    assert len(parts) == 3
    assert reply(folder) == reply(parts[1]) == expected
    (folder / "other-Q4_K_M.gguf").touch()
    refused(r"has 2 GGUF models\. Name one as .*many:TAG.*other-Q4_K_M.gguf, tiny-F32.gguf", folder)
    refused("no GGUF model with the tag Q8_0", f"{folder}:Q8_0")
    assert reply(f"{folder}:f32") == expected
    refused("holds part 3 of 3 .* original names", parts[2].rename(folder / "renamed.gguf"))
    refused("00003-of-00003.gguf is missing", parts[0])


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Repositories are folders under `root`. `fetched` lists the files that were downloaded into the cache."""
    state = SimpleNamespace(root=tmp_path / "hub", fetched=[], online=True)
    cache = tmp_path / "cache"

    def listing(name):
        if not state.online or not (state.root / name).exists():
            raise ConnectionError("no route")
        return {str(path.relative_to(state.root / name)): path for path in (state.root / name).rglob("*.*")}

    def model_info(name, **_):
        files = [SimpleNamespace(rfilename=file, size=path.stat().st_size) for file, path in listing(name).items()]
        return SimpleNamespace(siblings=files)

    def download(name, *, allow_patterns, **_):
        repository = cache / f"models--{name.replace('/', '--')}"
        snapshot = repository / "snapshots" / "abc"
        if state.online or not snapshot.exists():
            for file, path in listing(name).items():
                if any(fnmatch.fnmatch(file, pattern) for pattern in allow_patterns) and not (snapshot / file).exists():
                    (snapshot / file).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy(path, snapshot / file)
                    state.fetched.append(file)
            (repository / "refs").mkdir(parents=True, exist_ok=True)
            (repository / "refs" / "main").write_text("abc")
        return snapshot

    def read_ranges(_, path, mode, **options):
        return io.BytesIO((state.root / path).read_bytes())

    monkeypatch.setattr(huggingface_hub.HfFileSystem, "open", read_ranges)
    monkeypatch.setattr(huggingface_hub, "model_info", model_info)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache))
    return state


SPLIT = ["BF16/m-BF16-00001-of-00002.gguf", "BF16/m-BF16-00002-of-00002.gguf"]
REPOSITORY = [
    *SPLIT,
    *(f"m-{tag}.gguf" for tag in ("Q4_K", "Q4_K_M", "UD-Q4_K_M", "UD-Q5_K_M", "Q8_0", "F16")),
    *(f"{kind}-m-Q4_K_M.gguf" for kind in ("dflash", "mtp", "mmproj")),
    "imatrix.gguf",
    "config.json",
]


@pytest.mark.parametrize(
    ("name", "drafter", "files"),
    [
        ("me/m", False, ["config.json", "m-Q4_K_M.gguf"]),
        ("me/m-GGUF", False, ["m-Q4_K_M.gguf"]),
        ("me/m:q4_k", False, ["m-Q4_K.gguf"]),
        ("me/m:UD-Q4_K_M", False, ["m-UD-Q4_K_M.gguf"]),
        ("me/m:Q5_K_M", False, ["m-UD-Q5_K_M.gguf"]),
        ("me/m:F16", False, ["m-F16.gguf"]),
        ("me/m:BF16", False, SPLIT),
        ("me/m:Q4_K_M", True, ["dflash-m-Q4_K_M.gguf"]),
        ("me/m:mtp-m-Q4_K_M.gguf", True, ["mtp-m-Q4_K_M.gguf"]),
    ],
)
def test_only_the_chosen_file_is_fetched_and_it_is_found_again_offline(hub, name, drafter, files):
    for file in REPOSITORY:
        path = hub.root / name.partition(":")[0] / file
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    path = locate(name, drafter=drafter)
    assert sorted(hub.fetched) == files
    assert str(path).endswith(next(file for file in files if file != "config.json"))
    hub.online = False
    assert locate(name, drafter=drafter) == path


def test_a_name_that_the_hub_lacks_may_be_a_mistyped_folder(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    hub.online = False
    for name in ("my-draftr", "runs/my-draftr"):
        refused(f"there is no folder {name} here", name)
    refused(r"or name a local folder\.$", "me/absent")


def test_a_hub_file_runs_unless_it_is_absent_or_too_large(hub, saved, contents, tmp_path, monkeypatch):
    contents.write(hub.root / "me/m" / "m-F32.gguf")
    refused(r"no GGUF model with the tag Q4_K_M\. Name one as me/m:TAG.*: m-F32.gguf", "me/m:Q4_K_M")
    refused("Cannot get me/absent from the Hugging Face hub", "me/absent:Q4_K_M")
    shutil.copytree(saved("llama")[1], hub.root / "me/floats")
    refused("me/floats has no GGUF files", "me/floats:Q4_K_M")
    (tmp_path / "memory.max").write_text("1000")
    with monkeypatch.context() as patch:
        patch.setattr(system, "_CONTAINER_LIMITS", [tmp_path / "memory.max"])
        refused("does not fit", "me/m:F32")
    assert not hub.fetched
    assert reply("me/m:F32") == reply(saved("llama")[1])


def test_a_refusal_comes_before_the_download_and_names_a_file_that_works(hub, contents, tmp_path, monkeypatch):
    whole = contents.write(hub.root / "me/m" / "m-F32.gguf")
    contents.quantise(["F16"]).write(hub.root / "me/m" / "F16" / "m-F16.gguf", split_max_tensors=20)
    contents.tensors["blk.0.ffn_up.weight"] = "TQ2_0", np.zeros((72, 66), np.uint8)
    for tag in ("TQ2_0", "UD-TQ2_0"):
        contents.write(hub.root / "me/m" / f"m-{tag}.gguf")
    refused(r"type TQ2_0, which dflash2 does not read\. Take me/m:m-F16.gguf instead", "me/m:TQ2_0")
    (tmp_path / "memory.max").write_text(str(whole.stat().st_size * 3 // 4))
    monkeypatch.setattr(system, "_CONTAINER_LIMITS", [tmp_path / "memory.max"])
    refused(r"does not fit.* me/m:m-F16.gguf fits as it is", "me/m:F32")
    assert not hub.fetched
    assert len(reply("me/m:m-F16.gguf")) == 6


@pytest.mark.parametrize("published", [True, False])
def test_a_quantised_model_gets_the_quantised_drafter_if_it_is_there(
    hub, saved, contents, drafter_folder, monkeypatch, published
):
    name = "z-lab/Qwen3.8-27B-DFlash2"
    shutil.copytree(drafter_folder, hub.root / name)
    if published:
        gguf_files.of_drafter(drafter_folder, saved("llama")[1]).write(hub.root / f"{name}-GGUF" / "dflash-Q4_K_M.gguf")
    contents.write(hub.root / "me/Qwen3.8-27B-GGUF" / "m-F32.gguf")
    monkeypatch.setattr(GgufCheckpoint, "quantised", property(lambda own: "Q8_0" in own.path.name))
    contents.write(hub.root / "me/Qwen3.8-27B-GGUF" / "m-Q8_0.gguf")
    drafts = [LLM(f"me/Qwen3.8-27B-GGUF:{tag}")._loaded.plan.draft_name for tag in ("F32", "Q8_0")]
    assert drafts == [name, f"{name}-GGUF:Q4_K_M" if published else name]


@pytest.mark.parametrize(
    ("file", "metadata"),
    [
        ("Qwen3-4B-Q4_K_M.gguf", {}),
        ("models--me--Qwen3-4B-GGUF/snapshots/abc/model.gguf", {}),
        ("model.gguf", {"general.name": "Qwen3 4B"}),
        ("model.gguf", {"general.base_model.0.repo_url": "https://huggingface.co/Qwen/Qwen3-4B"}),
    ],
)
def test_a_gguf_file_finds_the_drafter_of_its_original(hub, contents, drafter_folder, tmp_path, file, metadata):
    shutil.copytree(drafter_folder, hub.root / "z-lab/Qwen3-4B-DFlash-b16")
    assert ModelFiles(contents.write(tmp_path / "unknown.gguf"), None, drafting=True).draft_name is None
    contents.metadata |= metadata
    assert ModelFiles(contents.write(tmp_path / file), None, drafting=True).draft_name == "z-lab/Qwen3-4B-DFlash-b16"


@pytest.mark.parametrize(
    ("family", "file", "name", "drafter"),
    [
        ("muse", "muse-glimmer-30B-kquant-17gb.gguf", None, "z-lab/Muse-Glimmer-30B-DFlash2"),
        ("muse", "model.gguf", "Muse Glimmer Hf", "z-lab/Muse-Glimmer-30B-DFlash2"),
        ("qwen3-moe", "Qwen_Qwen3-30B-A3B-Q4_K_M.gguf", None, "RedHatAI/Qwen3-30B-A3B-speculator.dflash"),
        ("hybrid-experts", "Qwen3.6-35B-A3B-UD-Q4_K_XL.gguf", None, "incoai/Qwen3.6-35B-A3B-DFlash2"),
    ],
)
def test_the_files_of_larger_families_find_their_drafters(
    hub, saved, drafter_folder, tmp_path, family, file, name, drafter
):
    shutil.copytree(drafter_folder, hub.root / drafter)
    contents = gguf_files.of_model(saved(family)[1])
    contents.metadata["general.name"] = name
    assert ModelFiles(contents.write(tmp_path / file), None, drafting=True).draft_name == drafter


def test_the_base_model_of_a_card_leads_to_its_drafter(hub, model_folder, drafter_folder):
    shutil.copytree(drafter_folder, hub.root / "z-lab/Qwen3-4B-DFlash-b16")
    (model_folder / "README.md").write_text("---\nbase_model:\n- Qwen/Qwen3-4B\n---\n")
    tiny.edit_json(model_folder / "config.json", quantization_config={"quant_method": "awq"})
    shutil.copytree(model_folder, hub.root / "me/small")
    for model in (model_folder, "me/small"):
        assert ModelFiles(model, None, drafting=True).draft_name == "z-lab/Qwen3-4B-DFlash-b16"
    (model_folder / "README.md").write_text("---\nbase_model: [\n---\n")
    assert ModelFiles(model_folder, None, drafting=True).draft_name is None


def test_the_types_have_the_numbers_and_names_of_the_gguf_package():
    ours = {number: kind.name for number, kind in TYPES.items()} | OTHER_TYPES
    assert {kind.value: kind.name for kind in gguf.GGMLQuantizationType}.items() <= ours.items()


def test_another_type_is_refused_by_name_with_a_file_to_take(contents, tmp_path):
    contents.tensors["blk.0.ffn_up.weight"] = "TQ2_0", np.zeros((72, 66), np.uint8)
    refused("type TQ2_0, .* Take the model's Q4_K_M or Q8_0 file", contents.write(tmp_path / "model.gguf"))
    contents.architecture = "rwkv7"
    refused("architecture 'rwkv7'.* safetensors", contents.write(tmp_path / "model.gguf"))


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"general.type": "adapter"}, "of type 'adapter'"),
        ({"llama.expert_count": 8}, "expert_count` is not implemented"),
        ({"llama.logit_scale": 0.5}, "logit_scale` is not implemented"),
        ({"prism.hadamard.version": 1}, "hadamard.version` is not implemented"),
        ({"llama.rope.scaling.type": "longrope"}, "'longrope'; only default"),
        ({"llama.rope.dimension_count": 4}, "partial_rotary_factor` is not implemented"),
        ({"llama.block_count": 2**40}, "block_count` must be from 1 to 1,024"),
        ({"llama.attention.key_length": 2**30}, "key_length` must be from 1 to 4,096"),
        ({"llama.block_count": None}, "block_count` is missing. Fetch or convert"),
        ({"llama.attention.head_count": [6, 6]}, "must give each of 4 layers a size"),
        ({"llama.block_count": 5}, "do not match its metadata. Tensors missing: model.layers.4"),
        ({"llama.feed_forward_length": 64}, r"up_proj.weight is \[72, 48\], not \[64, 48\]"),
        ({"tokenizer.ggml.pre": "\x1b[2Jnew"}, r"pre` is '\\x1b\[2Jnew', so the text would not be split"),
        ({"tokenizer.ggml.pre": None}, "pre` is 'default'"),
        ({"tokenizer.ggml.model": "rwkv"}, "model` is 'rwkv'"),
        ({"tokenizer.ggml.merges": ["a b"]}, "merges` has 'a b', which is not in the vocabulary"),
        ({"tokenizer.ggml.tokens": [1, 2]}, "tokens` must be a list of str"),
        ({"tokenizer.ggml.token_type": [1, 1]}, "has 2 entries for 260 tokens"),
    ],
)
def test_metadata_that_is_foreign_or_wrong_names_its_key(contents, tmp_path, metadata, message):
    contents.metadata |= metadata
    refused(message, contents.write(tmp_path / "model.gguf"))


@pytest.mark.parametrize(
    ("family", "keys", "message"),
    [
        ("qwen3-moe", {"expert_used_count": 7}, "expert_used_count` must be from 1 to 6, not 7"),
        ("qwen3-moe", {"expert_count": 2**30}, "expert_count` must be from 1 to 4,096"),
        ("qwen3-moe", {"expert_count": 12, "expert_feed_forward_length": 10}, r"is \[6, 20, 48\], not \[120, 48\]"),
        ("qwen3-moe", {"expert_gating_func": 2}, "expert_gating_func` is not implemented"),
        ("qwen3-moe", {"expert_group_count": 2}, "expert_group_count` is not implemented"),
        ("qwen3-moe", {"expert_weights_scale": 2.5}, "expert_weights_scale` is not implemented"),
        ("hybrid-experts", {"expert_shared_feed_forward_length": None}, "shared_feed_forward_length` is missing"),
        ("muse", {"attention.sliding_window_pattern": [True]}, "pattern` has 1 entries for 4 layers"),
        ("muse", {"logit_scale": None}, "logit_scale` is missing"),
    ],
)
def test_a_familys_own_metadata_is_checked(saved, tmp_path, family, keys, message):
    refused(message, gguf_files.of_model(saved(family)[1]).set(keys).write(tmp_path / "model.gguf"))


def test_an_unknown_tensor_is_refused(saved, drafter_folder, tmp_path):
    contents = gguf_files.of_drafter(drafter_folder, saved("llama")[1])
    contents.tensors["markov_w1.weight"] = np.ones((2, 2), np.float32)
    refused("does not know in a dflash file: markov_w1.weight", saved("llama")[1], contents.write(tmp_path / "d.gguf"))


def test_a_file_that_is_cut_short_or_no_gguf(contents, tmp_path):
    path = contents.write(tmp_path / "model.gguf")
    data = path.read_bytes()
    opened = open_checkpoint(path)
    for wrong, message in [
        (data[:-100], f"it has {len(data) - 100:,} bytes, and its tensors need {len(data):,}"),
        *((data[:size], "damaged or cut short") for size in (0, 3, 10, 2000)),
        (b"<!DOCTYPE html>", "not in the GGUF format"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"GGUF\0\0\0\3" + data[8:], "big-endian"),
        (b"GGUF\4\0\0\0" + data[8:], "GGUF version 4"),
    ]:
        path.write_bytes(wrong)
        refused(message, path)
    path.write_bytes(data[:2000])
    with pytest.raises(DFlash2Error, match=r"it ends within output_norm\.weight"):
        opened.weights.read("model.norm.weight")


CAPPED = """
import resource, sys
from dflash2 import LLM, DFlash2Error
import dflash2.llm
cap = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + (200 << 20)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for path in sys.argv[1:]:
    try:
        LLM(path, device="cpu")
    except DFlash2Error as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems do not enforce RLIMIT_AS")
def test_absurd_counts_in_a_large_file_are_refused_under_a_memory_cap(tmp_path):
    def header(tensors, entries, rest=b""):
        return struct.pack("<4sIQQ", b"GGUF", 3, tensors, entries) + rest

    name = struct.pack("<Q1s", 1, b"k")
    cases = {
        header(2**60, 0): "tensors, and the limit is",
        header(0, 2**60): "metadata entries, and the limit is",
        header(0, 1, struct.pack("<Q", 2**31)): "bytes in a name",
        header(0, 1, name + struct.pack("<IQ", 8, 2**31)): "runs past 64 MiB",
        header(0, 1, name + struct.pack("<IIQ", 9, 8, 2**28)): "array items, and the limit is",
        header(0, 1, name + struct.pack("<IIQ", 9, 12, MAX_ARRAY_ITEMS)): "`general.architecture` is missing",
        header(0, 1, name + struct.pack("<IIQ", 9, 9, 1) * 5000): "unknown type 9",
        header(1, 0, name + struct.pack("<I", 2**31)): "axes",
        header(1, 0, name + struct.pack("<IQQ", 2, 2**40, 2**40)): "claims the shape",
    }
    paths = [tmp_path / f"{index}.gguf" for index in range(len(cases))]
    for path, start in zip(paths, cases, strict=True):
        with path.open("wb") as file:
            file.write(start)
            file.truncate(1 << 32)  # sparse: the counts cannot be refuted by the file's size
    result = subprocess.run([sys.executable, "-c", CAPPED, *paths], capture_output=True, text=True, timeout=120)
    assert not result.stderr
    for line, expected in zip(result.stdout.splitlines(), cases.values(), strict=True):
        assert expected in line


def test_a_damaged_header_loads_or_gets_one_clear_message(tmp_path):
    for original in gguf_fuzz.originals(tmp_path):
        outcomes = gguf_fuzz.fuzz(original, range(100))
        assert outcomes["refused"] > 50
        assert outcomes["loaded"]
