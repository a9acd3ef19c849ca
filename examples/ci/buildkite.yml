# .buildkite/pipeline.yml
# Set MATRIXRUN_URL to git+https://HOST/OWNER/matrixrun@TAG in the pipeline's settings, and name your suite.
# `$$` escapes a variable, so that the step's shell expands it.
env:
  SUITE: example

steps:
  - label: test
    key: test
    parallelism: 2
    agents: {queue: gpu}
    # Buildkite counts jobs from 0. It also cleans the checkout, so the history is kept outside.
    # The compile cache is in the agent's home folder, so it is kept too.
    command: |
      python3 -m venv .venv && .venv/bin/pip install "matrixrun[vllm] @ $$MATRIXRUN_URL"
      SHARD=$$((BUILDKITE_PARALLEL_JOB + 1))
      .venv/bin/matrixrun suite="$$SUITE" unfit=fail shard="$$SHARD/$$BUILDKITE_PARALLEL_JOB_COUNT" reports.dir="reports/shard-$$SHARD" history="$$HOME/matrixrun-history.json"
    artifact_paths: reports/shard-*/**/*

  - label: report
    depends_on: test
    allow_dependency_failure: true
    command: |
      python3 -m venv .venv && .venv/bin/pip install "matrixrun @ $$MATRIXRUN_URL"
      buildkite-agent artifact download 'reports/shard-*' .
      trap 'buildkite-agent annotate --context matrixrun < reports/merged/summary.md' EXIT
      .venv/bin/matrixrun report reports/shard-* --into reports/merged
    artifact_paths: reports/merged/**/*

  - label: audit
    if: build.source == "schedule"
    agents: {queue: gpu}
    command: |
      python3 -m venv .venv && .venv/bin/pip install "matrixrun[vllm] @ $$MATRIXRUN_URL"
      .venv/bin/matrixrun audit suite="$$SUITE" reports.dir=reports/audit
    artifact_paths: reports/audit/**/*
