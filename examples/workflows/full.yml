# The full suite, with its held-out examples and canary, each night and before a release.
# slmgate is a submodule or a copy at tools/slmgate.
name: Full gate

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
  workflow_call:
    secrets:
      SLMGATE_CACHE_KEY:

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

      # A fork's pull request can read every cache, and this store holds held-out examples. So it is cached only in
      # encrypted form, and only if the repository has the secret SLMGATE_CACHE_KEY.
      - uses: actions/cache/restore@v4
        with:
          path: store.tar.enc
          key: slmgate-full-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: slmgate-full-

      - name: Decrypt the store
        env:
          KEY: ${{ secrets.SLMGATE_CACHE_KEY }}
        run: |
          if [[ -f store.tar.enc ]]; then
            openssl aes-256-cbc -d -pbkdf2 -pass env:KEY -in store.tar.enc | tar --extract ||
              echo "The cache has another key, so this run starts with an empty store."
            rm store.tar.enc
          fi

      - name: Gate the candidate
        uses: ./tools/slmgate
        with:
          model: candidate
          suite: full
          extras: transformers,canary

      # Saved after a time-out too, so that the next run continues where this one stopped.
      - name: Encrypt the store
        if: always()
        env:
          KEY: ${{ secrets.SLMGATE_CACHE_KEY }}
        run: |
          if [[ -n $KEY && -d .slmgate ]]; then
            tar --create .slmgate | openssl aes-256-cbc -pbkdf2 -pass env:KEY -out store.tar.enc
          fi

      - if: always() && hashFiles('store.tar.enc') != ''
        uses: actions/cache/save@v4
        with:
          path: store.tar.enc
          key: slmgate-full-${{ github.run_id }}-${{ github.run_attempt }}

      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: full-gate-report
          path: slmgate-report
