id: mistral-community/pixtral-12b
heads: 32
kv_heads: 8
layers: 40
head_dim: 128
weights: 25.4GB
dtype: bfloat16
needs_gpu: true
