name: chat
command: sh start.sh --alias smollm2 --parallel 4 --ctx-size 8192
runtime: process # llama.cpp is not a Python package, so the function uses the one on its machine.
concurrency: 4 # As --parallel.
maxInstances: 2
llm:
  models: smollm2
  routes: [/v1/chat/completions, /v1/completions, /v1/responses]
  routing: prefix-aware
  tokenLimit: 100000-M
env:
  HF_HUB_DISABLE_TELEMETRY: 1
