defaults: [_cpu, _gpu, /known_issues/vllm, _self_]
description: Answers held to a choice, a regular expression and a JSON schema
set:
  workload: structured
  workload.rows: 30
  workload.checks.finish_reason: stop
  engine.max_model_len: 2048
  # Otherwise a small model may fill its JSON with blanks until it runs out of tokens.
  engine.structured_outputs_config.disable_any_whitespace: true
matrix:
  model: [smollm, llama_1b]
  engine.structured_outputs_config.backend: [xgrammar, guidance]
  parallel.tp: [1, 2]
exclude:
  - {model: smollm, parallel.tp: 2}
adjust:
  - when: {device: cpu}
    set: {workload.rows: 2}
