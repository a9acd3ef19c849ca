id: Qwen/Qwen2.5-VL-3B-Instruct
heads: 16
kv_heads: 2
layers: 36
head_dim: 128
weights: 7.5GB
dtype: bfloat16
needs_gpu: true
