# yaml-language-server: $schema=./fnplane.schema.json
name: hello
# serve.py passes these arguments to `vllm serve`. Each new instance downloads the model (3 GB) from Hugging Face,
# unless its machine has cached it. To upload a model instead, put it in this folder and give its path.
command: >-
  python serve.py Qwen/Qwen2.5-1.5B-Instruct --served-model-name chat --max-model-len 8192 --max-num-seqs 64
  --disable-uvicorn-access-log
gpu: L40S # Any NVIDIA GPU of 16 GB or more will do. `fnplane cluster list` shows those on offer.
path: /v1/chat/completions # Where `fnplane invoke` posts.
llm:
  models: chat # As --served-model-name. OpenAI's SDKs name it FUNCTION_ID/chat.
  routes: [/v1/chat/completions, /v1/completions, /v1/responses]
  routing: prefix-aware
concurrency: 64 # As --max-num-seqs.
minInstances: 0
maxInstances: 1
scaleToZeroAfter: 30m # A cold start takes minutes.
startupTimeout: 20m # The time to download, load and compile the model. Installing vLLM does not count.
drainTimeout: 5m # A stopping instance has this long to finish its responses.
env: # These turn off the libraries' usage reports.
  VLLM_NO_USAGE_STATS: 1
  HF_HUB_DISABLE_TELEMETRY: 1
  DO_NOT_TRACK: 1

# secrets: [HF_TOKEN] # For a gated or private model. Its value comes from the environment of `fnplane deploy`.
