set: {resources: {memory: 64MiB, cpus: 0.5}}
cases:
  echo: {set: {driver: echo, workload.data: [hello], workload.checks.contains: hello}}
  shout:
    set:
      driver: shout
      vars: {volume: 3, word: hey}
      parallel.replicas: 2
      workload: {task: chat, data: [hello, hello again], checks: {contains: HELLO}}
  skips: {set: {driver: plain, vars.word: skip, workload.data: [hello]}}
  fails: {set: {driver: plain, vars.word: fail, workload.data: [hello]}}
  variables: {set: {function: "release_functions:record_variables"}}
