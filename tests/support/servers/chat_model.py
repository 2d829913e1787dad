"""Installs the server and the model of examples/chat, following its README."""

import sys
from pathlib import Path

from tests.support.servers.programs import conda_create, install_once, run_installer

LLAMA_VERSION = "9222"
CHAT_EXAMPLE = Path(__file__).parents[3] / "examples" / "chat"


def chat_example() -> Path:
    """Return a cached directory with the llama.cpp server and the model file that the chat example needs.

    On first use, both are prepared with the steps in the example's README.
    """

    def install(home: Path) -> None:
        conda_create(home / ".llama", f"llama.cpp={LLAMA_VERSION}=cpu*")
        python = str(home / ".venv" / "bin" / "python")
        run_installer(home, sys.executable, "-m", "venv", ".venv")
        run_installer(home, python, "-m", "pip", "install", "--requirement", str(CHAT_EXAMPLE / "requirements.txt"))
        run_installer(home, python, str(CHAT_EXAMPLE / "convert.py"), "model.gguf")

    return install_once(f"chat-{LLAMA_VERSION}", install)
