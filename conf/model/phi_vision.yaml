id: microsoft/Phi-3.5-vision-instruct
heads: 32
kv_heads: 32
layers: 32
head_dim: 96
weights: 8.3GB
dtype: bfloat16
needs_gpu: true
engine:
  trust_remote_code: true  # Its config and processor are code in the repository.
