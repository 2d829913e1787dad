"""Installs the server of examples/chat, following its README, and downloads its model."""

import sys
from pathlib import Path

from tests.support.servers.programs import conda_create, install_once, run_installer

LLAMA_VERSION = "9222"
CHAT_EXAMPLE = Path(__file__).parents[3] / "examples" / "chat"


def chat_example() -> Path:
    """Return a cached home directory for the chat example, which holds llama.cpp and the downloaded model."""

    def install(home: Path) -> None:
        conda_create(home / "llama.cpp", f"llama.cpp={LLAMA_VERSION}=cpu*")
        uv_run = ["-m", "uv", "run", "--no-project", "--python", sys.executable]
        convert = [
            "--with-requirements",
            f"{CHAT_EXAMPLE}/requirements.txt",
            f"{CHAT_EXAMPLE}/convert.py",
            "model.gguf",
        ]
        variables = {"HF_HOME": str(home / ".cache" / "huggingface"), "HF_HUB_DISABLE_TELEMETRY": "1"}
        run_installer(home, sys.executable, *uv_run, *convert, **variables)
        (home / "model.gguf").unlink()

    return install_once(f"chat-home-{LLAMA_VERSION}", install)
