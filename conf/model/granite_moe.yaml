# A small mixture of 32 experts, for expert parallelism.
id: ibm-granite/granite-3.1-1b-a400m-instruct
heads: 16
kv_heads: 8
layers: 24
head_dim: 64
weights: 2.7GB
dtype: bfloat16
needs_gpu: true
