# The fast suite on each change, with the summary as a comment on the pull request.
# slmgate is a submodule or a copy at tools/slmgate.
name: Fast gate

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read
  pull-requests: write

concurrency:
  group: fast-gate-${{ github.ref }}
  cancel-in-progress: true

jobs:
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          lfs: true
          submodules: true
          persist-credentials: false

      # Outputs are stored under a hash of their inputs, so an older store is always safe to start from.
      # A fork's pull request can read this cache, so keep the fast suite on the dev split.
      - uses: actions/cache/restore@v4
        with:
          path: .slmgate
          key: slmgate-fast-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: slmgate-fast-

      - name: Gate the candidate
        uses: ./tools/slmgate
        with:
          model: candidate
          suite: fast
          extras: transformers

      - if: ${{ !cancelled() }}
        uses: actions/cache/save@v4
        with:
          path: .slmgate
          key: slmgate-fast-${{ github.run_id }}-${{ github.run_attempt }}

      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: slmgate-report
          path: slmgate-report

      # A fork's pull request has no right to comment. It still gets the job summary.
      - name: Comment on the pull request
        if: >-
          !cancelled() && hashFiles('slmgate-report/summary.md') != ''
          && github.event.pull_request.head.repo.full_name == github.repository
        env:
          GH_TOKEN: ${{ github.token }}
          NUMBER: ${{ github.event.pull_request.number }}
        # All workflows comment as the same user, so a hidden first line marks the comment that is ours to update.
        run: |
          export MARK='<!-- slmgate: fast gate -->'
          { echo "$MARK"; cat slmgate-report/summary.md; } > "$RUNNER_TEMP/comment.md"
          issues=repos/$GITHUB_REPOSITORY/issues
          ours='.[] | select(.user.login == "github-actions[bot]" and (.body | startswith(env.MARK))) | .id'
          id=$(gh api --paginate "$issues/$NUMBER/comments" --jq "$ours" | tail -n 1)
          if [[ -n $id ]]; then
            gh api --silent --method PATCH "$issues/comments/$id" --field "body=@$RUNNER_TEMP/comment.md"
          else
            gh api --silent "$issues/$NUMBER/comments" --field "body=@$RUNNER_TEMP/comment.md"
          fi
