# .github/workflows/matrixrun.yml
# Set the repository variable MATRIXRUN_URL to git+https://HOST/OWNER/matrixrun@TAG, and name your suite.
name: matrixrun

on:
  push:
    branches: [main]
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

env:
  MATRIXRUN_URL: ${{ vars.MATRIXRUN_URL }}
  SUITE: example

jobs:
  test:
    runs-on: [self-hosted, linux]  # A machine with GPUs.
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2]
    env:
      SHARD: ${{ matrix.shard }}
      MATRIXRUN_CACHE: .matrixrun
    steps:
      - uses: actions/checkout@v4
      - run: python3 -m venv .venv && .venv/bin/pip install "matrixrun[vllm] @ $MATRIXRUN_URL"
      # A cache entry cannot be changed, so each run saves a new one and restores the latest.
      - uses: actions/cache/restore@v4
        id: history
        with:
          path: |
            reports/history.json
            .matrixrun/compile-cache
          key: history-${{ matrix.shard }}-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: history-${{ matrix.shard }}-
      - run: .venv/bin/matrixrun suite="$SUITE" unfit=fail compile_cache_size=2GiB shard="$SHARD/2" reports.dir="reports/shard-$SHARD"
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
      - uses: actions/cache/save@v4
        if: always()
        with:
          path: |
            reports/history.json
            .matrixrun/compile-cache
          key: ${{ steps.history.outputs.cache-primary-key }}
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: shard-${{ matrix.shard }}
          path: reports/shard-${{ matrix.shard }}
          overwrite: true

  report:
    needs: test
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    steps:
      - run: python3 -m venv .venv && .venv/bin/pip install "matrixrun @ $MATRIXRUN_URL"
      - uses: actions/download-artifact@v4
        with:
          pattern: shard-*
          path: reports
      - run: .venv/bin/matrixrun report reports/shard-* --into reports/merged
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: report
          path: reports/merged
          overwrite: true

  audit:
    if: github.event_name == 'schedule'
    runs-on: [self-hosted, linux]
    steps:
      - uses: actions/checkout@v4
      - run: python3 -m venv .venv && .venv/bin/pip install "matrixrun[vllm] @ $MATRIXRUN_URL"
      - run: .venv/bin/matrixrun audit suite="$SUITE" reports.dir=reports/audit
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: audit
          path: reports/audit
          overwrite: true
