# An embedding model that is small enough for a CPU.
id: sentence-transformers/all-MiniLM-L6-v2
heads: 12
kv_heads: 12
layers: 6
head_dim: 32
weights: 91MB
dtype: float32
