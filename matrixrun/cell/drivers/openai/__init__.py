"""The driver `openai`, and the client and server handling that `vllm_serve` shares with it."""
