# The 17 cases of Ray's test_batch_vllm.py, by number: docs/ray-cases.md. The models with `smol` or
# `distil` in their names stand in on a CPU.
defaults: [_cpu, _gpu, /known_issues/vllm, _self_]
description: Batch inference with ray.data.llm
set:
  driver: ray_data
  workload.rows: 60
  ray_data: {batch_size: 16, tokenize_stage: false, detokenize_stage: false}
  engine.enable_chunked_prefill: true

x-stages: &stages {ray_data.tokenize_stage: true, ray_data.detokenize_stage: true}
x-long: &long {engine.max_model_len: 16384, engine.max_num_batched_tokens: 2048}

cases:
  chat:  # 2
    set: {<<: [*stages, *long], model: llama_1b, workload: chat}

  parallel:  # 3 and 4
    set: {<<: *long, model: llama_1b, workload: chat, workload.rows: 120, compare: {layout: single}}
    matrix:
      layout:
        single: {parallel.replicas: 1}
        tp: {parallel.tp: 2, parallel.replicas: 2}
        pp: {parallel.pp: 2, parallel.replicas: 2}

  lora:  # 5
    set:
      <<: *stages
      workload.task: chat
      workload.data:  # Each adapter's prompt is also sent to the base model.
        - {prompt: Tell me a story., adapter: random}
        - {prompt: Describe a cat., adapter: random}
        - {prompt: "What is the capital of France?", expected: Paris}
      workload.rows: 30
      ray_data.batch_size: 2
      engine: {enable_lora: true, max_lora_rank: 32, max_model_len: 4096}
    matrix: {model: [llama_1b, smollm]}

  vision:  # 1, 6, 7 and 8
    set:
      workload: vision
      engine.max_model_len: 4096
      ray_data.prepare_multimodal_stage.chat_template_content_format: openai
    include:
      - {model: phi_vision}
      - {model: llava_7b}
      - {model: pixtral_12b, parallel.tp: 2, parallel.replicas: 2}
      - {model: qwen_vl_3b, parallel.tp: 2}
      - {model: smolvlm}
    adjust:
      - when: {model: phi_vision}
        set: {ray_data.prepare_multimodal_stage.chat_template_content_format: string}
      - when: {model: pixtral_12b}
        set: {ray_data.prepare_multimodal_stage.apply_sys_msg_formatting: true}

  video:  # 9
    set:
      model: qwen_vl_3b
      parallel.tp: 2
      engine.max_model_len: 4096
      ray_data.prepare_multimodal_stage.chat_template_content_format: openai
      # A red square, of which the video has two frames.
      vars.frame: iVBORw0KGgoAAAANSUhEUgAAADgAAAA4AQMAAACSSKldAAAAA1BMVEX/AAAZ4gk3AAAADklEQVR42mNgGAVDGQAAAcAAAb8Xq8EAAAAASUVORK5CYII=
      workload.task: chat
      workload.data:
        - expected: red
          messages:
            - role: user
              content:
                - {type: video_url, video_url: {url: "data:video/jpeg;base64,${vars.frame},${vars.frame}"}}
                - {type: text, text: "What colour is this video? Answer in one word."}

  queue:  # 10 and 11
    set:
      <<: *long
      model: llama_1b
      workload: chat
      workload.rows: 12000
      workload.sampling.max_tokens: 1
      workload.checks.expected: false
      ray_data: {batch_size: 4, ballast: 4000000}
    matrix: {parallel.replicas: [1, 4]}

  placement:  # 12 to 16
    set:
      model: opt_1b
      engine: {enable_prefix_caching: true, max_num_batched_tokens: 4096}
      compare: {placement: single}
    matrix:
      placement:
        single: {parallel.tp: 1}
        ray: &ray {parallel.tp: 2, parallel.pp: 2, engine.distributed_executor_backend: ray}
        ray_bundles: &bundles
          <<: *ray
          ray_data.placement_group_config.bundles: [&one {CPU: 1, GPU: 1}, *one, *one, *one]
        ray_strict: {<<: *bundles, ray_data.placement_group_config.strategy: STRICT_PACK}
        mp: &mp {parallel.tp: 2, parallel.pp: 2, engine.distributed_executor_backend: mp}
        mp_bundles: {<<: *mp, ray_data.placement_group_config.bundles: [&gpu {GPU: 1}, *gpu, *gpu, *gpu]}

  small_placement:
    set:
      model: distilgpt2
      parallel.tp: 2
      engine.distributed_executor_backend: mp
      ray_data.placement_group_config.bundle_per_worker: {CPU: 1, GPU: 1}
      ray_data.ballast: 4000000
      ray_data.batch_size: 2

  chained:  # 17
    matrix:
      size:
        full: {model: opt_1b, parallel.replicas: {min: 1, max: 4}, ray_data.second_processor.concurrency: {min: 3, max: 4}}
        small: {model: smollm, parallel.replicas: {min: 1, max: 2}, ray_data.second_processor.concurrency: 1}

adjust:
  - when: {device: cpu}
    set:
      workload.rows: 4
      workload.sampling.max_tokens: 12
      # The one rank then runs in the engine's core, which saves an import of vLLM.
      env.VLLM_ENABLE_V1_MULTIPROCESSING: "0"

known_issues:
  base_rows_get_an_adapter:
    issue: vllm-project/vllm#48421
    reason: On a CPU, rows without an adapter get the one in the last slot, so that slot must stay empty.
    when: {device: cpu, case: lora}
    action: workaround
    set: {engine.max_loras: 2}
    error: "CheckFailed: adapters:"
