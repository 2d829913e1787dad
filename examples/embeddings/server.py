"""An HTTP function that computes sentence embeddings with all-MiniLM-L6-v2 and ONNX Runtime.

The model is loaded before the server listens, so the instance receives no call until it is ready. The variable MODEL
names a Hugging Face repository, or a folder that holds tokenizer.json and onnx/model.onnx.
"""

import os
from pathlib import Path

import numpy as np
import onnxruntime
import uvicorn
from fastapi import FastAPI
from huggingface_hub import hf_hub_download
from pydantic import BaseModel, Field
from tokenizers import Padding, Tokenizer, Truncation

MODEL = os.getenv("MODEL", "Xenova/all-MiniLM-L6-v2")
MAX_TOKENS = 256


def model_file(name: str) -> str:
    return str(Path(MODEL, name)) if Path(MODEL).is_dir() else hf_hub_download(MODEL, name)


tokenizer_config = Tokenizer.from_file(model_file("tokenizer.json"))
tokenizer_config.truncation, tokenizer_config.padding = Truncation(MAX_TOKENS), Padding()
tokenizer = tokenizer_config.compile()
# If onnxruntime-gpu is installed, the session uses the GPUs in CUDA_VISIBLE_DEVICES.
providers = [name for name in onnxruntime.get_available_providers() if name.startswith(("CUDA", "CPU"))]
session = onnxruntime.InferenceSession(model_file("onnx/model.onnx"), providers=providers)
app = FastAPI()


class Texts(BaseModel):
    texts: list[str] = Field(min_length=1, max_length=256)
    """The texts to embed."""


@app.get("/v2/health/ready")
async def ready() -> None:
    pass


@app.post("/embed")
def embed(request: Texts) -> dict[str, list[list[float]]]:
    """Return one embedding for each text: the mean of its token vectors, scaled to unit length."""
    encoded = tokenizer.encode_batch(request.texts)
    mask = np.array([encoding.attention_mask for encoding in encoded], dtype=np.int64)
    inputs = {
        "input_ids": np.array([encoding.ids for encoding in encoded], dtype=np.int64),
        "token_type_ids": np.zeros_like(mask),
        "attention_mask": mask,
    }
    sums = (session.run(None, inputs)[0] * mask[:, :, np.newaxis]).sum(axis=1)
    return {"embeddings": (sums / np.linalg.norm(sums, axis=1, keepdims=True)).tolist()}


if __name__ == "__main__":
    uvicorn.run(app, host=os.getenv("HOST", "127.0.0.1"), port=int(os.getenv("PORT", "8000")))
