# Converts the model to llama.cpp's format, and serves it. The arguments are passed to llama-server.
set -e
PATH="$HOME/llama.cpp/bin:$PATH"
if ! command -v llama-server >/dev/null; then
    echo "llama-server is neither on the PATH nor in ~/llama.cpp/bin. README.md says how to install it." >&2
    exit 1
fi
[ -e model.gguf ] || python convert.py model.gguf
exec llama-server --model model.gguf --host "$HOST" --port "$PORT" "$@"
