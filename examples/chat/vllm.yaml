name: vllm-chat
image: vllm/vllm-openai:v0.11.0
command: >-
  --model Qwen/Qwen2.5-7B-Instruct --port 8000 --max-num-seqs 64 --enable-prefix-caching
  --enable-auto-tool-choice --tool-call-parser hermes
gpu: H100 # Or any other of 24 GB or more.
concurrency: 64 # As --max-num-seqs.
env:
  VLLM_NO_USAGE_STATS: 1
  HF_HUB_DISABLE_TELEMETRY: 1
llm:
  models: Qwen/Qwen2.5-7B-Instruct
  routes: [/v1/chat/completions, /v1/completions, /v1/responses]
  routing: prefix-aware
