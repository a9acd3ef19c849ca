defaults: [_cpu, /known_issues/vllm, _self_]
description: LoRA adapters by row, which must change the base model's answers
set:
  workload: lora
  workload.rows: 60
  engine: {enable_lora: true, max_lora_rank: 8, max_model_len: 2048}
  compare: {engine.max_loras: 2, parallel.tp: 1}
matrix:
  model: [smollm, llama_1b]
  engine.max_loras: [2, 1]  # With one slot, the adapters take turns.
  parallel.tp: [1, 2]
exclude:
  - {model: smollm, parallel.tp: 2}
adjust:
  - when: {device: cpu}
    set: {workload.rows: 4}
