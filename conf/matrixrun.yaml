# The defaults of every suite. A project's own conf/matrixrun.yaml is merged over this file, and may set
# any key of a cell or of a run. docs/suites.md lists them all, with their defaults.
start: warm
timeout: {total: 30m, silence: 10m, grace: 15s}
retry: {attempts: 3}
