# Known bugs in vLLM. A suite includes them with `defaults: [/known_issues/vllm, _self_]`.

# Seen with vLLM 0.9 on vision models, in ray-project/ray#53824. The replicas belong to one cell, so a
# compile cache per cell does not prevent it.
compile_cache_race:
  issue: vllm-project/vllm#18851
  reason: Replicas on one node race on the torch.compile cache.
  when: {parallel.tp: ">=2", parallel.replicas: ">=2"}
  versions: {torch: "<2.8"}
  error: failed to get the hash of the compiled graph
  kind: compile  # With this kind, its cells start with an empty compile cache.
  strict: false  # A race does not fail every time.

# This error follows another failure at start-up. If the log shows that failure, it is the cause, and the cell
# stays red.
executor_without_workers:
  issue: vllm-project/vllm#17811
  reason: An executor that fails before it has workers hides why behind an AttributeError.
  when: [{parallel.tp: ">=2"}, {parallel.pp: ">=2"}]
  versions: {vllm: "==0.8.5"}
  error: "'MultiprocExecutor' object has no attribute 'workers'"
  strict: false  # Most engines start.

cpu_pipeline_parallel:
  issue: docs/faults/vllm-cpu-pipeline-parallel.md
  reason: An eager engine on the CPU skips the warm-up that makes the buffer between pipeline stages.
  when: {device: cpu, parallel.pp: ">=2", engine.enforce_eager: true}
  versions: {vllm: ">=0.31"}
  error: assert self.intermediate_tensors is not None

# A mixture of experts fails in the same way without expert parallelism, but a condition cannot tell it from a
# dense model, which passes.
cpu_experts_data_parallel:
  issue: vllm-project/vllm#57837
  reason: On the CPU, vLLM lacks the collective `all_gatherv`, which sends tokens to the experts of other ranks.
  when: {device: cpu, parallel.dp: ">=2", engine.enable_expert_parallel: true}
  error: raise NotImplementedError

cpu_expert_parallel:
  issue: docs/faults/vllm-cpu-expert-parallel.md
  reason: The CPU's kernel is given the ids of all experts, and the weights of only its own rank's.
  when: {device: cpu, parallel.tp: ">=2", parallel.dp: 1, engine.enable_expert_parallel: true}
  error: Segfault encountered
  kind: crash
  strict: false  # An index that is out of bounds need not crash.
