defaults: [_cpu, _gpu, /known_issues/vllm, _self_]
description: A fault that needs a full batch, planted in an example worker
set:
  workload.sampling: {max_tokens: 4, ignore_eos: true}
  # Random tokens may be answered with blanks, so the length is checked instead of the text.
  workload.checks: {non_empty: false, finish_reason: length}
  engine: {enable_chunked_prefill: true, max_model_len: 512, max_num_batched_tokens: 256, max_num_seqs: 16}

x-short: &short {data: {generator: tokens, length: 16}, rows: 2, repeat: 10}
x-long: &long {data: {generator: tokens, length: 300, seed: 1}, rows: 2, repeat: 2}

matrix:
  model: [distilgpt2, llama_1b]
  worker:
    stock: {engine.worker_cls: auto}
    counting: {engine.worker_cls: matrixrun.cell.example_worker.CountingWorker}
  batches:
    short: {workload.phases: [*short]}
    long: {workload.phases: [*short, *long]}
exclude:
  - {worker: stock, batches: short}  # The long cell starts with the same batches.

known_issues:
  full_step:
    issue: docs/checks.md#a-fault-that-needs-a-full-batch
    reason: The example worker has no slot for a step of max_num_batched_tokens.
    when: {worker: counting, batches: long}
    error: "/IndexError: list index out of range/"
