description: Llamas of random weights on plain torch, sharing a GPU, with no network and no vLLM
set:
  driver: transformers
  model: random_llama
  workload.data: {generator: tokens, length: 64, vocabulary: 1000}
  workload.rows: 16
  workload.sampling: {max_tokens: 50, ignore_eos: true}
  # With random weights many tokens are almost equally likely, so rounding can reorder many of them.
  workload.checks: {finish_reason: length, top_n: 20}
  compare: {engine.attn_implementation: eager}
  estimate: 10s
matrix:
  vars.size: [300m, 1b, 3b, 7b, 14b]
  engine.attn_implementation: [eager, sdpa]
exclude:
  - {device: cpu, vars.size: [3b, 7b, 14b]}

x-wide: &wide {hidden_size: 4096, intermediate_size: 14336}

adjust:
  - when: {vars.size: 300m}
    set:
      engine.config: {hidden_size: 1024, intermediate_size: 4096}
      model: {head_dim: 32, weights: 0.6GiB}
      resources.gpu_memory: 2GiB
  - when: {vars.size: 1b}
    set: {resources.gpu_memory: 4GiB}
  - when: {vars.size: 3b}
    set:
      engine.config: {<<: *wide, num_hidden_layers: 12}
      model: {head_dim: 128, layers: 12, weights: 5.4GiB}
      resources.gpu_memory: 8GiB
  - when: {vars.size: 7b}
    set:
      engine.config: {<<: *wide, num_hidden_layers: 32}
      model: {head_dim: 128, layers: 32, weights: 13.5GiB}
      resources.gpu_memory: 17GiB
  - when: {vars.size: 14b}
    set:
      engine.config: {<<: *wide, num_hidden_layers: 64}
      model: {head_dim: 128, layers: 64, weights: 26.5GiB}
      resources.gpu_memory: 32GiB
  - when: {device: cpu}
    set:
      engine.dtype: float32
      engine.config: {vocab_size: 1000, hidden_size: 128, intermediate_size: 256, num_hidden_layers: 2}
      model: {head_dim: 4, layers: 2, weights: 2MiB}
      workload.rows: 4
      workload.sampling.max_tokens: 8
  - when: {device: cpu, vars.size: 1b}
    set: {engine.config.num_hidden_layers: 4, model.layers: 4}
