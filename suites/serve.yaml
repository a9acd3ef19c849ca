defaults: [_cpu, _gpu, /known_issues/vllm, _self_]
description: vLLM's OpenAI-compatible server, under concurrent requests
set:
  driver: vllm_serve
  workload.rows: 60

cases:
  chat:  # The streamed answer must equal the unstreamed one.
    set: {workload: chat, engine.max_model_len: 4096, compare: {workload.sampling.stream: false}}
    matrix:
      model: [smollm, llama_1b]
      workload.sampling.stream: [false, true]

  parallel:
    set: {workload.sampling.stream: true, compare: {layout: single}}
    matrix:
      model: [distilgpt2, opt_1b]
      layout:
        single: {parallel.tp: 1}
        tp: {parallel.tp: 2}
        pp: {parallel.pp: 2}
        ray: {parallel.tp: 2, engine.distributed_executor_backend: ray}
        replicas: {parallel.replicas: 2}
    exclude:
      - {device: cpu, layout: ray}  # vLLM has no ray backend on a CPU.

  vision:
    set: {workload: vision, engine.max_model_len: 4096}
    include:
      - {model: smolvlm}
      - {model: qwen_vl_3b, parallel.tp: 2}

adjust:
  - when: {device: cpu}
    set: {workload.rows: 6}
  - when: {device: cpu, case: vision}
    set: {workload.rows: 3}
