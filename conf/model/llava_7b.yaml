id: llava-hf/llava-1.5-7b-hf
heads: 32
kv_heads: 32
layers: 32
head_dim: 128
weights: 14.1GB
dtype: float16
needs_gpu: true
