# @package _global_
driver: openai
server:
  ready: /health
  command:
    - trtllm-serve
    - ${model.id}
    - --host=127.0.0.1
    - --port={port}
    - --tp_size=${parallel.tp}
    - --pp_size=${parallel.pp}
    - --extra_llm_api_options={engine_file}
