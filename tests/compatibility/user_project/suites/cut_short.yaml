# Run one at a time, the first cell fails, and `max_failures=1` leaves the others to be resumed.
set: {resources: {memory: 64MiB, cpus: 1}, estimate: 1s}
cases:
  first: {set: {command: ["false"], estimate: 1h}}
  command: {set: {command: ["true"]}}
  secret: {set: {function: "release_functions:require_secret", env.SERVICE_TOKEN: not-a-real-token}}
  model:
    set: {driver: echo, workload.data: [hello], workload.checks.contains: hello, compare: {engine.seed: 1}}
    matrix: {engine.seed: [1, 2]}
