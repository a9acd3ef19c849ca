defaults: [_cpu, _gpu, /known_issues/vllm, _self_]
description: LoRA adapters by row, which must change the base model's answers
set:
  workload: lora
  workload.rows: 60
  engine: {enable_lora: true, max_lora_rank: 8, max_model_len: 2048}
  compare: {engine.max_loras: 3, parallel.tp: 1}
matrix:
  model: [smollm, llama_1b]
  engine.max_loras: [3, 1]  # More slots than adapters, and one slot that forces swapping.
  parallel.tp: [1, 2]
exclude:
  - {model: smollm, parallel.tp: 2}
adjust:
  - when: {device: cpu}
    set: {workload.rows: 4}
known_issues:
  base_rows_get_an_adapter:
    issue: vllm-project/vllm#48421
    reason: On a CPU, rows without an adapter get the one in the last slot.
    when: {device: cpu, engine.max_loras: 1}
    error: "CheckFailed: adapters:"
