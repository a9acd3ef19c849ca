# SmolVLM's architecture with 2 layers, heads that split over 2 or 4 ranks, and random weights.
# It exercises tensor parallelism anywhere. Its text is noise.
defaults: [_smolvlm, _self_]
heads: 12
kv_heads: 4
layers: 2
head_dim: 64
weights: 175MB
dtype: bfloat16
engine:
  load_format: dummy
  hf_overrides:
    text_config: {num_attention_heads: 12, num_key_value_heads: 4, num_hidden_layers: 2}
    vision_config: {num_hidden_layers: 2}
