# .gitlab-ci.yml
# Set the CI/CD variable MATRIXRUN_URL to git+https://HOST/OWNER/matrixrun@TAG, and name your suite.
# A container has 64 MiB of /dev/shm, too little for an engine with several ranks. In the runner's
# config.toml, set `shm_size = 8589934592` and `gpus = "all"` under [runners.docker].
stages: [test, report]

variables:
  SUITE: example

default:
  image: python:3.12

.on-gpus:
  stage: test
  tags: [gpu]
  before_script:
    - python3 -m venv .venv && .venv/bin/pip install "matrixrun[vllm] @ $MATRIXRUN_URL"

test:
  extends: .on-gpus
  parallel: 2
  variables:
    MATRIXRUN_CACHE: .matrixrun
  script:
    - .venv/bin/matrixrun suite="$SUITE" unfit=fail compile_cache_size=2GiB shard="$CI_NODE_INDEX/$CI_NODE_TOTAL" reports.dir="reports/shard-$CI_NODE_INDEX"
  cache:
    key: history-$CI_NODE_INDEX
    paths: [reports/history.json, .matrixrun/compile-cache/]
    when: always
  artifacts:
    when: always
    paths: ["reports/shard-*/"]

report:
  stage: report
  needs: [test]
  when: always
  script:
    - python3 -m venv .venv && .venv/bin/pip install "matrixrun @ $MATRIXRUN_URL"
    - .venv/bin/matrixrun report reports/shard-* --into reports/merged
  artifacts:
    when: always
    paths: [reports/merged/]
    reports:
      junit: reports/merged/junit*.xml

audit:
  extends: .on-gpus
  rules:
    - if: $CI_PIPELINE_SOURCE == "schedule"
  script:
    - .venv/bin/matrixrun audit suite="$SUITE" reports.dir=reports/audit
  artifacts:
    when: always
    paths: [reports/audit/]
    reports:
      junit: reports/audit/junit*.xml
