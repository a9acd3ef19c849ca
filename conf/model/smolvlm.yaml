# Small enough for a CPU. Its 9 heads cannot be split over 2 ranks.
defaults: [_smolvlm, _self_]
heads: 9
kv_heads: 3
layers: 30
head_dim: 64
weights: 513MB
dtype: bfloat16
