# The full suite, with its held-out examples and canary, each night and before a release.
# slmgate is a submodule or a copy at tools/slmgate.
name: Full gate

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
  workflow_call:

permissions:
  contents: read

jobs:
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 300
    steps:
      - uses: actions/checkout@v5
        with:
          lfs: true
          submodules: true
          persist-credentials: false

      - uses: actions/cache/restore@v4
        with:
          path: .slmgate
          key: slmgate-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: slmgate-

      - name: Gate the candidate
        uses: ./tools/slmgate
        with:
          model: candidate
          suite: full
          extras: transformers,canary

      # Saved after a time-out too, so that the next run continues where this one stopped.
      - if: always()
        uses: actions/cache/save@v4
        with:
          path: .slmgate
          key: slmgate-${{ github.run_id }}-${{ github.run_attempt }}

      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: full-gate-report
          path: slmgate-report
