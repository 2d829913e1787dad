name: chat
command: .llama/bin/llama-server --model model.gguf --alias smollm2 --port $PORT --parallel 4 --ctx-size 8192
concurrency: 4 # As --parallel.
maxInstances: 2
llm:
  models: smollm2
  routes: [/v1/chat/completions, /v1/completions, /v1/responses]
  routing: prefix-aware
  tokenLimit: 100000-M
