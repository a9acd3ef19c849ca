# @package _global_
driver: openai
server:
  ready: /health
  command:
    - python
    - -m
    - sglang.launch_server
    - --model-path=${model.id}
    - --host=127.0.0.1
    - --port={port}
    - --tp-size=${parallel.tp}
    - --pp-size=${parallel.pp}
    - --enable-metrics
    - "{engine}"
