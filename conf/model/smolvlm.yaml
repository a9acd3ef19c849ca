# Small enough for a CPU. Its 9 heads cannot be split over 2 ranks.
id: HuggingFaceTB/SmolVLM-256M-Instruct
heads: 9
kv_heads: 3
layers: 30
head_dim: 64
weights: 513MB
dtype: bfloat16
engine:
  # One tile for each image, where the default makes 17.
  mm_processor_kwargs: {do_image_splitting: false, size: {longest_edge: 512}}
