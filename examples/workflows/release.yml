# On a version tag: the full suite, then the quantized file is built, checked, and only then released.
# slmgate is a submodule or a copy at tools/slmgate.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  full:
    uses: ./.github/workflows/full.yml
    secrets:
      SLMGATE_CACHE_KEY: ${{ secrets.SLMGATE_CACHE_KEY }}

  artifact:
    needs: full
    # Speed and memory are this runner's. Name a self-hosted one to measure the target device.
    runs-on: ubuntu-latest
    timeout-minutes: 300
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v5
        with:
          lfs: true
          submodules: true
          persist-credentials: false

      - name: Build the quantized file, and check it against its checkpoint
        uses: ./tools/slmgate
        with:
          model: checkpoints/candidate
          quantization: Q4_K_M
          reference: checkpoints/candidate
          suite: full
          extras: build,canary
          output: reports/device

      - name: Gate the same file against the baseline
        uses: ./tools/slmgate
        with:
          model: reports/device/model.gguf
          suite: full
          extras: build,canary
          output: reports/gate

      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: artifact-reports
          path: |
            reports
            !reports/device/model.gguf

      - name: Release the file that passed
        env:
          GH_TOKEN: ${{ github.token }}
        # A release's file must be under 2 GiB, so a larger model goes up in parts.
        run: |
          cd reports/device
          sha256sum model.gguf > model.gguf.sha256
          cp ../gate/summary.md notes.md
          files=(model.gguf)
          if (( $(stat -c %s model.gguf) >= 2 * 1024 ** 3 )); then
            split --bytes 2000M --numeric-suffixes model.gguf model.gguf.part
            files=(model.gguf.part*)
            printf '\nJoin the parts with:\n\n    cat model.gguf.part* > model.gguf\n' >> notes.md
          fi
          gh release create "$GITHUB_REF_NAME" "${files[@]}" model.gguf.sha256 --notes-file notes.md
