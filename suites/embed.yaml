defaults: [_cpu, _gpu, /known_issues/vllm, _self_]
description: Embeddings and class scores from vLLM, which must be those of plain transformers
set:
  workload.rows: 60
  engine.max_model_len: 256
  compare: {runner: reference}

x-runners: &runners
  reference: {driver: transformers}
  vllm: {driver: vllm}
  vllm_tp2: {driver: vllm, parallel.tp: 2}

cases:
  embed:
    set: {workload: embed}
    matrix: {model: [minilm, qwen_embedding], runner: *runners}
  classify:
    set: {workload: classify, model: cross-encoder/ms-marco-MiniLM-L6-v2}
    matrix: {runner: *runners}

exclude:
  - {device: cpu, case: classify, runner: vllm_tp2}

adjust:
  - when: {model: minilm}
    set: {workload.checks.dimensions: 384}
  - when: {model: qwen_embedding}
    set: {workload.checks.dimensions: 1024}
  - when: {device: cpu}
    set: {workload.rows: 4, engine.max_model_len: 256}
