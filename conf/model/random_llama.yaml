# A Llama of 1.1 billion seeded random weights, for the driver transformers. Nothing is downloaded.
# It has no tokenizer, so its rows are token ids.
id: random-llama
heads: 32
kv_heads: 8
layers: 16
head_dim: 64
weights: 2.1GiB
dtype: bfloat16
engine:
  dtype: bfloat16
  config:
    model_type: llama
    vocab_size: 32000
    hidden_size: 2048
    intermediate_size: 8192
    num_hidden_layers: 16
    num_attention_heads: 32
    num_key_value_heads: 8
