defaults: [_cpu, _gpu, /known_issues/vllm, _self_]
description: Chat, and text whose answers must not change with the parallel layout
set:
  workload.rows: 60
  engine.max_model_len: 2048

cases:
  chat:
    set: {workload: chat, workload.checks.no_repetition: true}
    matrix: {model: [smollm, llama_1b]}

  reference:
    set: {model: llama_1b, workload: chat, compare: {driver: transformers}}
    matrix: {driver: [transformers, vllm]}

  parallel:
    set: {workload: generate, compare: {parallel.tp: 1, parallel.pp: 1, parallel.replicas: 1}}
    matrix:
      model: [distilgpt2, llama_1b]
      parallel.tp: [1, 2]
      parallel.pp: [1, 2]
      parallel.replicas: [1, 2]

exclude:
  - {device: cpu, model: llama_1b}
  - {device: cuda, model: [smollm, distilgpt2]}
  # On a CPU, a cell uses one kind of parallelism at a time, so that two cores are enough.
  - {device: cpu, parallel.tp: 2, parallel.pp: 2}
  - {device: cpu, parallel.tp: 2, parallel.replicas: 2}
  - {device: cpu, parallel.pp: 2, parallel.replicas: 2}

adjust:
  - when: {device: cpu}
    set: {workload.rows: 2, workload.sampling.max_tokens: 8}
