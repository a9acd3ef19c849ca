defaults: [_cpu, _gpu, _self_]
description: Vision-language batch inference
set:
  workload: vision
  workload.rows: 60
  engine.max_model_len: 4096
  engine.enable_chunked_prefill: true
  engine.limit_mm_per_prompt: {image: 1}
matrix:
  model: [smolvlm, smolvlm_shrunk, llava_7b, pixtral_12b, qwen_vl_3b]
  parallel.tp: [1, 2]
  parallel.replicas: [1, 2]
exclude:
  # The shrunk model stands in for SmolVLM only where that cannot be split.
  - {model: smolvlm_shrunk, parallel.tp: 1}
adjust:
  # Replicas can race on compiling (vllm-project/vllm#18851), which a filled cache would hide.
  - when: {parallel.tp: ">=2", parallel.replicas: ">=2"}
    set: {compile_cache: private}
  - when: {device: cpu}
    set: {workload.rows: 3}
  # Random weights name no colour, and might pick only blanks or end at once. Limited to these tokens
  # ("and", "of", "in" and "to"), the model gives empty text only if the engine is at fault.
  - when: {model: smolvlm_shrunk}
    set:
      workload.checks.expected: false
      workload.sampling.allowed_token_ids: [284, 282, 281, 288]
