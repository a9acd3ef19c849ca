# A chat model that is small enough for a CPU. Its 9 heads cannot be split over 2 ranks.
id: HuggingFaceTB/SmolLM2-135M-Instruct
heads: 9
kv_heads: 3
layers: 30
head_dim: 64
weights: 269MB
dtype: bfloat16
