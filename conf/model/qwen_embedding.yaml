id: Qwen/Qwen3-Embedding-0.6B
heads: 16
kv_heads: 8
layers: 28
head_dim: 128
weights: 1.2GB
dtype: bfloat16
needs_gpu: true
