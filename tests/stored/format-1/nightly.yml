sources:
  up: { git: "git://127.0.0.1:35821/up", version-file: version.txt }
images:
  app:
    context: .
    platforms: linux/amd64
    bases: { base: "127.0.0.1:45533/base/busybox:1" }
    sources: up
    caches: objects
    tags: ${{ date }}
    moving-tags: latest
    checks:
      runs: { run: "true" }
    benchmarks:
      speed:
        run: >-
          echo '[{"name": "step", "unit": "ms", "value": 3}]' > $NIGHTLY_OUT/benchmark.json
        rounds: 1
build: { network: none }
