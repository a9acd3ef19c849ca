id: facebook/opt-1.3b
heads: 32
kv_heads: 32
layers: 24
head_dim: 64
weights: 2.6GB
dtype: float16
needs_gpu: true
