"""Converts SmolLM2 from Hugging Face to a GGUF file for llama.cpp: `python convert.py model.gguf`.

To convert another SmolLM2 model, set the environment variable MODEL to its Hugging Face repository or to a local
folder. Most larger models are already published as GGUF, and need no conversion.
"""

import json
import os
import sys
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401 (It teaches numpy the weights' type, bfloat16.)
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

MODEL = os.getenv("MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")

folder = Path(MODEL)
if not folder.is_dir():
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"):
        folder = Path(hf_hub_download(MODEL, name)).parent
config, tokenizer = (json.loads((folder / name).read_bytes()) for name in ("config.json", "tokenizer.json"))
heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}

writer = gguf.GGUFWriter(sys.argv[1], "llama")
writer.add_context_length(config["max_position_embeddings"])
writer.add_embedding_length(config["hidden_size"])
writer.add_feed_forward_length(config["intermediate_size"])
writer.add_block_count(config["num_hidden_layers"])
writer.add_head_count(heads["q_proj"])
writer.add_head_count_kv(heads["k_proj"])
writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
writer.add_rope_freq_base(config["rope_theta"])

vocabulary = tokenizer["model"]["vocab"]
special = {token["id"] for token in tokenizer["added_tokens"]}
writer.add_tokenizer_model("gpt2")
writer.add_tokenizer_pre("smollm")
writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
writer.add_token_types(
    [gguf.TokenType.CONTROL if id in special else gguf.TokenType.NORMAL for id in range(len(vocabulary))]
)
gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)

names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
for name, weights in load_file(folder / "model.safetensors").items():
    # Reorder the attention weights: llama.cpp's rotary embedding pairs adjacent dimensions, while transformers pairs
    # the two halves.
    if count := heads.get(name.split(".")[-2]):
        weights = weights.reshape(count, 2, -1, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)
    kind = np.float16 if weights.ndim > 1 else np.float32
    writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weights.astype(kind))

writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
