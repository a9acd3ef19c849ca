set: {resources.cpus: 1}
cases:
  first: {set: {command: ["false"], estimate: 1h}}
  vllm:
    set:
      model: distilgpt2
      workload: {data: [The capital of France is], sampling: {max_tokens: 4}}
      engine: {enforce_eager: true, max_model_len: 128, dtype: float32}
      env.TORCHDYNAMO_DISABLE: "1"
