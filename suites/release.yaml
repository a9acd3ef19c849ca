# Run it, `matrixrun accept reports/latest`, and later runs are judged against baselines/release.json.
defaults: [_cpu, _gpu, /known_issues/vllm, _self_]
description: A release gate on accuracy and serving speed, against the accepted baseline
set:
  driver: vllm_serve
  model: llama_1b
  share_engine: true
  engine.max_model_len: 2048

cases:
  accuracy:  # The paired test needs no limit. The minimum covers a run that has no baseline.
    set:
      workload:
        data: {generator: copying}
        rows: 2000
        score: contains
        sampling.max_tokens: 1
      gates.accuracy.min: 0.5

  serving:
    set:
      workload:
        data: {generator: tokens, length: 1024}
        rows: 200
        sampling.max_tokens: 128
      gates:
        ttft_p50: {max_rise: 10%}
        tpot_p50: {max_rise: 10%}
        tokens_per_second: {max_drop: 10%}
    matrix:
      workload.load.concurrency: [1, 4, 16]

adjust:
  - when: {device: cpu}
    set: {model: distilgpt2, engine.max_model_len: 512}
  - when: {device: cpu, case: accuracy}
    set: {workload.rows: 200}
  - when: {device: cpu, case: serving}
    set: {workload.rows: 32, workload.data.length: 16, workload.sampling.max_tokens: 4}
