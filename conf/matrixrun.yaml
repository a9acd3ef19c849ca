# What every suite starts from. A project's own conf/matrixrun.yaml goes on top of this file, and takes
# any key of a cell or of a run. docs/suites.md lists them all, with their defaults.
defaults:
  - model: null
  - parallel: null
  - engine: null
  - workload: null
  - cluster: null
  - _self_

start: warm
timeout: {total: 30m, silence: 10m, grace: 15s}
retry: {attempts: 3}
