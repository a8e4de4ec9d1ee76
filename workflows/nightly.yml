# Installs the nightly that wrote this file. After an upgrade, `nightly init --github --force` writes it again.
# It reads two repository variables:
#   NIGHTLY_PACKAGE  where pip finds that version, such as git+https://github.com/acme/nightly@COMMIT
#                    (optional if NIGHTLY_ORIGIN below says so)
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

# On a pull request, or on any branch but the default one, nightly works in a scope, and leaves real tags and caches alone.
env:
  NIGHTLY_VERSION: "0.3.0"
  NIGHTLY_ORIGIN: ""
  NIGHTLY_PACKAGE: ${{ vars.NIGHTLY_PACKAGE }}
  OWN_PACKAGES: ghcr.io/${{ github.repository }}
  CELLS: ${{ inputs.cell || '*' }}
  BASE: ${{ github.event.pull_request.base.sha }}

jobs:
  resolve:
    # A fork's pull request may not push, and should not run on your builders.
    if: github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository
    runs-on: ubuntu-latest
    outputs:
      matrix: ${{ steps.matrix.outputs.matrix }}
      any: ${{ steps.matrix.outputs.any }}
      shards: ${{ steps.matrix.outputs.shards }}
    steps:
      - &checkout
        uses: actions/checkout@v7
        with:
          fetch-depth: 0
          clean: false # keeps .nightly, with the fetched sources, on a runner of your own
      - &python
        uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - &install
        name: Install nightly
        run: |
          package=${NIGHTLY_PACKAGE:-${NIGHTLY_ORIGIN:?set the repository variable NIGHTLY_PACKAGE}}
          echo "nightly==$NIGHTLY_VERSION" >"$RUNNER_TEMP/version.txt"
          pip install --force-reinstall --constraint "$RUNNER_TEMP/version.txt" "$package"
      - &registry
        name: Publish to this repository's packages, unless the project names a registry
        run: |
          nightly config >"$RUNNER_TEMP/config.yml"
          grep -q '^registry:' "$RUNNER_TEMP/config.yml" || echo "NIGHTLY_REGISTRY=$OWN_PACKAGES" >>"$GITHUB_ENV"
      - &own-login
        name: Keep this job's login from other runners on the machine, whose logout would end it
        run: echo "DOCKER_CONFIG=$RUNNER_TEMP/docker" >>"$GITHUB_ENV"
      - &login # change this if the project's registry is not ghcr.io
        uses: docker/login-action@v4
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      # With an upstream down there is still a lock, and only the images that use it fail.
      - run: nightly resolve -o "$RUNNER_TEMP/lock.json" || test -s "$RUNNER_TEMP/lock.json"
      - id: matrix
        run: nightly matrix --format github --cell "$CELLS" ${BASE:+--changed-since "$BASE"}
      - uses: actions/upload-artifact@v7
        with:
          name: lock
          path: ${{ runner.temp }}/lock.json
          overwrite: true

  # Each compiles one part of the images that have `shards`. One that fails costs only time.
  shard:
    needs: resolve
    if: needs.resolve.outputs.shards != '[]'
    runs-on: ${{ vars.NIGHTLY_RUNNER || 'ubuntu-latest' }}
    timeout-minutes: 300
    continue-on-error: true
    strategy:
      fail-fast: false
      matrix:
        shard: ${{ fromJSON(needs.resolve.outputs.shards) }}
    steps:
      - *checkout
      - &runner
        id: runner
        name: Clean the checkout, and name this runner's builder
        run: |
          git clean -ffdxq --exclude=/.nightly
          rm -rf .nightly/logs
          echo "builder=nightly-$(cksum <<<"$RUNNER_NAME" | cut -d' ' -f1)" >>"$GITHUB_OUTPUT"
      - *python
      - *install
      - *registry
      - *own-login
      - *login
      - &buildx
        uses: docker/setup-buildx-action@v4
        with:
          name: ${{ steps.runner.outputs.builder }}
          keep-state: true
          driver-opts: |
            env.BUILDKIT_STEP_LOG_MAX_SIZE=-1
            env.BUILDKIT_STEP_LOG_MAX_SPEED=-1
      - &lock
        uses: actions/download-artifact@v8
        with:
          name: lock
          path: ${{ runner.temp }}
      # exec, so that a cancelled job's signal reaches nightly.
      - run: exec nightly build --lock "$RUNNER_TEMP/lock.json" --shard "$SHARD" --cell "$CELLS" ${BASE:+--changed-since "$BASE"}
        env:
          SHARD: ${{ matrix.shard }}
          BUILDX_BUILDER: ${{ steps.runner.outputs.builder }}

  shared:
    needs: [resolve, shard]
    if: ${{ !cancelled() && needs.resolve.outputs.any == 'true' }}
    runs-on: ${{ vars.NIGHTLY_RUNNER || 'ubuntu-latest' }}
    timeout-minutes: 1440
    steps:
      - *checkout
      - *runner
      - *python
      - *install
      - *registry
      - *own-login
      - *login
      - *buildx
      - *lock
      - run: exec nightly build --lock "$RUNNER_TEMP/lock.json" --shared only --cell "$CELLS" ${BASE:+--changed-since "$BASE"}
        env:
          BUILDX_BUILDER: ${{ steps.runner.outputs.builder }}
      - &tidy
        name: Remove the images that earlier nights pulled for their checks
        if: always()
        continue-on-error: true
        run: docker image prune --all --force --filter label=nightly.build --filter until=48h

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
      - *runner
      - *python
      - *install
      - *registry
      - *own-login
      - *login
      - *buildx
      - *lock
      - run: exec nightly build --lock "$RUNNER_TEMP/lock.json" --shared never --cell "$CELL"
        env:
          CELL: ${{ matrix.cell }}
          BUILDX_BUILDER: ${{ steps.runner.outputs.builder }}
      - *tidy
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: logs-${{ matrix.cell }}
          path: .nightly/logs
          include-hidden-files: true
          if-no-files-found: ignore
          overwrite: true

  verdict:
    needs: [resolve, shared, cell]
    # GitHub counts a skipped job as a passed check, so this one is never skipped.
    if: always()
    runs-on: ubuntu-latest
    steps:
      - name: Fail if the night did not start
        env:
          RESOLVE: ${{ needs.resolve.result }}
        run: |
          if [ "$RESOLVE" = skipped ]; then
            echo "::error::Nothing is built for a fork. Review it, then push its commits to a branch here."
          fi
          test "$RESOLVE" = success
      - *checkout
      - *python
      - *install
      - *registry
      - *own-login
      - *login
      - *lock
      - run: nightly verdict --lock "$RUNNER_TEMP/lock.json" --cell "$CELLS" ${BASE:+--changed-since "$BASE"}

  prune:
    needs: [resolve, verdict]
    if: ${{ !cancelled() && github.event_name == 'schedule' && needs.resolve.result == 'success' }}
    runs-on: ubuntu-latest
    steps:
      - *checkout
      - *python
      - *install
      - *registry
      - *own-login
      - *login
      - run: nightly prune --yes --if-configured
        env:
          GH_TOKEN: ${{ github.token }}
