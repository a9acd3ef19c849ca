# A cell that needs more nodes or GPUs than the cluster has is skipped.
defaults: [_cpu, _gpu, /known_issues/vllm, _self_]
description: Several nodes, data and expert parallelism, and prefill with decode, each against one engine
set:
  driver: vllm_serve
  model: llama_1b
  engine.max_model_len: 2048
  workload.rows: 32
  workload.sampling.stream: true
  compare: {layout: single}

cases:
  dense:
    matrix:
      layout:
        single: {}
        dp: {parallel.dp: 2}
        dp_nodes: {parallel.dp: 2, parallel.nodes: 2}
        tp_nodes: {parallel.tp: 2, parallel.nodes: 2}
        tp_pp_nodes: {parallel.tp: 2, parallel.pp: 2, parallel.nodes: 2}

  experts:
    set: {model: granite_moe}
    matrix:
      layout:
        single: {}
        tp_ep: {parallel.tp: 2, engine.enable_expert_parallel: true}
        dp_ep: {parallel.dp: 2, engine.enable_expert_parallel: true}
        dp_ep_offline: {parallel.dp: 2, engine.enable_expert_parallel: true, driver: vllm, workload.sampling.stream: null}
        dp_ep_nodes: {parallel.dp: 4, parallel.nodes: 2, engine.enable_expert_parallel: true}

  context:  # At tp=4, two ranks hold each of this model's KV heads, and so can split its tokens.
    set: {model: qwen_vl_3b}
    matrix:
      layout:
        single: {}
        dcp: {parallel.tp: 4, engine.decode_context_parallel_size: 2}

  prefill_decode:
    set:
      # ExampleConnector moves only whole blocks, which have 128 tokens on a CPU.
      workload.data: {generator: tokens, length: 300}
      workload.sampling.ignore_eos: true
      workload.checks.non_empty: false
    matrix:
      layout:
        single: {}
        files:  # On a cluster, set the connector's `shared_storage_path`: see docs/parts.md.
          roles: {prefill: {}, decode: {}}
          engine.kv_transfer_config.kv_connector: ExampleConnector
          gates.kv_transfer_rate.min: 0.8
        nixl:
          roles: {prefill: {}, decode: {}}
          gates.kv_transfer_rate.min: 0.99
        nixl_tp:
          roles: {prefill: {}, decode: {parallel.tp: 2}}
          gates.kv_transfer_rate.min: 0.99

exclude:
  - {device: cpu, layout: [nixl, nixl_tp]}  # NIXL is a package of its own, which a CPU build rarely has.
  - {device: cpu, layout: tp_pp_nodes}
  - {device: cpu, case: [experts, context]}

adjust:
  - when: {device: cpu}
    set: {model: distilgpt2, workload.rows: 4, workload.sampling.max_tokens: 8}

known_issues:
  example_connector_chunks:
    issue: vllm-project/vllm#53314
    reason: ExampleConnector stores only the first chunk of a prompt, and the reader expects the whole.
    when: {engine.kv_transfer_config.kv_connector: ExampleConnector}
    action: workaround
    set: {engine.enable_chunked_prefill: false}
    error: "shape mismatch: value tensor of shape"
