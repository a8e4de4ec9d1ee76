PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
# An installed package has its bytecode; without it every call of nightly would compile the source again.
unexport PYTHONDONTWRITEBYTECODE
# More processes than two cores can serve, since tests on engines and clusters spend half their time waiting.
PROCESSES ?= 4
PYTEST := $(BIN)/pytest --numprocesses $(PROCESSES) --no-loadscope-reorder --durations 10
QUICK_START := tests/docs/test_quick_start.py
ACTIONLINT := .venv/actionlint/bin/actionlint

.PHONY: test test-slow test-quick-start lint demo example pytorch downstream kernel-caches nvidia-packages gpu-cases pytorch-gpu bench bench-shards bench-cuda chaos simulation browser

test: $(READY) browser
	$(PYTEST) $(or $(TESTS),-m "not slow")

test-slow: $(READY)
	$(PYTEST) -m slow --ignore $(QUICK_START) $(TESTS)

test-quick-start: $(READY)
	$(BIN)/pytest $(QUICK_START)

lint: $(READY) $(ACTIONLINT)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	git ls-files '*/Dockerfile' ':!sandbox' ':!tests' | xargs $(BIN)/hadolint
	git ls-files '*.sh' dockerfiles/common/ccache .ci/run | xargs $(BIN)/shellcheck --external-sources --source-path=SCRIPTDIR
	$(ACTIONLINT) -shellcheck $(BIN)/shellcheck workflows/nightly.yml

$(ACTIONLINT): | $(READY)
	@command -v micromamba >/dev/null || \
		{ echo "Install micromamba, which fetches actionlint; or: make lint ACTIONLINT=/path/to/actionlint" >&2; exit 1; }
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv/actionlint --channel conda-forge 'actionlint>=1.7.12'

demo bench: $(READY)
	$(BIN)/python -m sandbox.$@ $(ARGS)

chaos simulation: $(READY)
	$(BIN)/python -m sandbox.stress.$@ $(ARGS)

example pytorch downstream kernel-caches nvidia-packages: $(READY)
	$(BIN)/python -m sandbox.real.$(subst -,_,$@) $(ARGS)

gpu-cases pytorch-gpu: $(READY)
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python sandbox/real/$(subst -,_,$@).py $(ARGS)

bench-shards: $(READY)
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python sandbox/bench/shards.py $(ARGS)

bench-cuda: $(READY)
	PATH="$(CURDIR)/$(BIN):$$PATH" sandbox/bench/cuda_hits.d/run.sh $(ARGS)

browser: $(READY)
	command -v chromium || command -v chromium-browser || command -v google-chrome || \
		{ [ "$$(id -u)" = 0 ] && grep -qx ID=debian /etc/os-release && \
			apt-get update -qq && apt-get install -qq --yes --no-install-recommends chromium; } || \
		$(BIN)/playwright install --only-shell chromium || \
		{ echo "The tests of the report page need Chromium on PATH; install it." >&2; exit 1; }

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
