enable_chunked_prefill: true
max_num_batched_tokens: 2048
