"""The drivers `vllm` and `vllm_serve`."""
