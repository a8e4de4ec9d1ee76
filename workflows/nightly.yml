# Set two repository variables:
#   NIGHTLY_PACKAGE  what pip installs nightly from, such as git+https://github.com/acme/nightly@COMMIT
#   NIGHTLY_RUNNER   the label of the runners that compile (optional; torch outgrows GitHub's own)
name: nightly

on:
  schedule:
    - cron: "0 5 * * *"
  workflow_dispatch:
    inputs:
      cell:
        description: A cell's name, or a glob
        default: "*"
  pull_request:

concurrency:
  group: nightly-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

permissions:
  contents: read
  packages: write

# On a pull request nightly works in the scope pr-NUMBER by itself, and leaves real tags and caches alone.
env:
  NIGHTLY_PACKAGE: ${{ vars.NIGHTLY_PACKAGE }}
  NIGHTLY_REGISTRY: ghcr.io/${{ github.repository }}
  CELLS: ${{ inputs.cell || '*' }}
  BASE: ${{ github.event.pull_request.base.sha }}

jobs:
  resolve:
    # A fork's pull request may not push, and should not run on your builders.
    if: ${{ !github.event.pull_request.head.repo.fork }}
    runs-on: ubuntu-latest
    outputs:
      matrix: ${{ steps.matrix.outputs.matrix }}
      any: ${{ steps.matrix.outputs.any }}
    steps:
      - &checkout
        uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - &python
        uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - &install
        name: Install nightly
        run: pip install "${NIGHTLY_PACKAGE:?set the repository variable NIGHTLY_PACKAGE}"
      - &login
        uses: docker/login-action@v3
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      # With an upstream down there is still a lock, and only the images that use it fail.
      - run: nightly resolve -o "$RUNNER_TEMP/lock.json" || test -s "$RUNNER_TEMP/lock.json"
      - id: matrix
        run: nightly matrix --format github --cell "$CELLS" ${BASE:+--changed-since "$BASE"}
      - uses: actions/upload-artifact@v4
        with:
          name: lock
          path: ${{ runner.temp }}/lock.json
          overwrite: true

  shared:
    needs: resolve
    if: needs.resolve.outputs.any == 'true'
    runs-on: ${{ vars.NIGHTLY_RUNNER || 'ubuntu-latest' }}
    timeout-minutes: 1440
    steps:
      - *checkout
      - *python
      - *install
      - *login
      - &buildx
        uses: docker/setup-buildx-action@v3
        with:
          driver-opts: |
            env.BUILDKIT_STEP_LOG_MAX_SIZE=-1
            env.BUILDKIT_STEP_LOG_MAX_SPEED=-1
      - &lock
        uses: actions/download-artifact@v4
        with:
          name: lock
          path: ${{ runner.temp }}
      # exec, so that a cancelled job's signal reaches nightly.
      - run: exec nightly build --lock "$RUNNER_TEMP/lock.json" --shared only --cell "$CELLS" ${BASE:+--changed-since "$BASE"}

  cell:
    needs: [resolve, shared]
    if: ${{ !cancelled() && needs.resolve.outputs.any == 'true' }}
    runs-on: ${{ vars.NIGHTLY_RUNNER || 'ubuntu-latest' }}
    timeout-minutes: 1440
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.resolve.outputs.matrix) }}
    steps:
      - *checkout
      - *python
      - *install
      - *login
      - *buildx
      - *lock
      - run: exec nightly build --lock "$RUNNER_TEMP/lock.json" --shared never --cell "$CELL"
        env:
          CELL: ${{ matrix.cell }}
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: logs-${{ matrix.cell }}
          path: .nightly/logs
          include-hidden-files: true
          if-no-files-found: ignore
          overwrite: true

  verdict:
    needs: [resolve, shared, cell]
    if: ${{ !cancelled() && needs.resolve.result != 'skipped' }}
    runs-on: ubuntu-latest
    steps:
      - *checkout
      - *python
      - *install
      - *login
      - *lock
      - run: nightly verdict --lock "$RUNNER_TEMP/lock.json" --cell "$CELLS" ${BASE:+--changed-since "$BASE"}
