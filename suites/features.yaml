defaults: [_cpu, _gpu, /known_issues/vllm, _self_]
description: Features that must really run, as the engine's own counters show
set:
  model: smollm
  engine.max_model_len: 2048
matrix:
  driver: [vllm, vllm_serve]

cases:
  prefix_cache:  # The second batch repeats the first. Only whole blocks are cached, of up to 128 tokens.
    set:
      engine.enable_prefix_caching: true
      workload:
        data: {generator: tokens, length: 160}
        rows: 2
        phases: [{repeat: 2}]
        sampling: {max_tokens: 4, ignore_eos: true}
        checks.non_empty: false  # Random tokens may be continued with white space.
      gates.prefix_cache_hit_rate.min: 0.3

  speculation:  # The answer repeats the prompt, from which the drafts are copied.
    set:
      engine.speculative_config: {method: ngram, num_speculative_tokens: 3, prompt_lookup_max: 3}
      workload:
        data:
          - prompt: red green blue black white, red green blue black white, red green blue black white, red
            expected: green blue black white
        sampling.max_tokens: 16
      gates.speculative_acceptance_rate.min: 0.5
