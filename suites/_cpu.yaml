# What vLLM needs on a CPU. A suite includes it with `defaults: [_cpu, _self_]`.
adjust:
  - when: {device: cpu}
    set:
      engine.enforce_eager: true
      engine.dtype: float32
      engine.max_model_len: 512
      engine.kv_cache_memory_bytes: 134217728  # 128 MiB. Unset, vLLM takes most of the host's memory.
      # The planner gives each rank one core. With thread binding, all cells would use the same cores.
      env.VLLM_CPU_OMP_THREADS_BIND: nobind
      env.OMP_NUM_THREADS: "1"
      env.THP_MEM_ALLOC_ENABLE: "1"  # Huge pages for large tensors: far fewer page faults.
  # Even an eager engine compiles a few helpers at tp>1, which needs a C++ compiler and most of a cell's time.
  - when: {device: cpu, engine.enforce_eager: "!=false"}
    set: {env.TORCHDYNAMO_DISABLE: "1"}
