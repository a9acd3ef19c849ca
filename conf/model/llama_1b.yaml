id: unsloth/Llama-3.2-1B-Instruct
heads: 32
kv_heads: 8
layers: 16
head_dim: 64
weights: 2.5GB
dtype: bfloat16
needs_gpu: true
