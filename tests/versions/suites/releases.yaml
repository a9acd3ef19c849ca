defaults: [_cpu, _self_]
description: Both vLLM drivers on every supported generation of vLLM
set:
  workload.rows: 2
  retry.attempts: 1
  leaks: fail
matrix:
  release:  # The test builds these environments, and links them into its project.
    v0_8: {environment.python: envs/vllm-0.8.5}
    v0_9: {environment.python: envs/vllm-0.9.2}
    v0_11: {environment.python: envs/vllm-0.11.0}
    v0_19: {environment.python: envs/vllm-0.19.1}
    v0_26: {environment.python: envs/vllm-0.26.0}
    newest: {environment.python: null}
  driver: [vllm, vllm_serve]

cases:
  generate:
    set:
      model: distilgpt2
      workload: generate
      workload.sampling.max_tokens: 8
      compare: {release: newest, driver: vllm}

  # This case has no `compare`, so that a server is asked for no log-probabilities.
  structured:
    set: {model: smollm, workload: structured, workload.rows: null}

  embed:
    set: {model: minilm, workload: embed, compare: {release: newest, driver: vllm}}

adjust:
  - when: {case: embed}
    set: {engine.max_model_len: 256}
