cases:
  command: {set: {command: ["true"]}}
  function: {set: {function: "release_functions:record_variables", vars: {text: "é\n", n: 1.0}}}
  secret_variable: {set: {command: ["true"], env.SERVICE_TOKEN: not-a-real-token}}
  secret_argument: {set: {command: [client, --api-key, 'quoted"key', "https://user:not-a-password@host"]}}
  model:
    set: {model: distilgpt2, workload: generate}
    matrix: {driver: [vllm, transformers, ray_data, vllm_serve]}
  model_with_secret: {set: {model: llava_7b, workload: vision, parallel.tp: 2, engine.hf_token: not-a-hub-token}}
