# @package _global_
# `model.id` is a GGUF file.
driver: openai
server:
  ready: /health
  command: [llama-server, --model, "${model.id}", --host, 127.0.0.1, --port, "{port}", "{engine}"]
