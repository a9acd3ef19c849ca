# Small enough for a CPU, with heads that split over 2 or 4 ranks. It has no chat template.
id: distilbert/distilgpt2
heads: 12
kv_heads: 12
layers: 6
head_dim: 64
weights: 353MB
dtype: float32
