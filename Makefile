PYTHON ?= python3
BIN := .venv/bin
# Two workers of one thread each: the models are small, so threads gain little.
# They take the files in the order that tests/conftest.py gives, the longest first.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

OFFLINE_FOR = HF_HUB_OFFLINE=1 PYTHONPATH="$(CURDIR)" timeout --foreground $(1) \
	$(firstword $(wildcard $(BIN)/python) $(PYTHON))

.PHONY: demo test quick gpu lint setup

demo: .venv/installed
	@mkdir -p runs
	@[ ! -t 1 ] || printf 'This takes about a minute. Its progress is in runs/demo.log.\r'
	@$(BIN)/fairbench audit --preset tiny --seeds 3 --out runs/demo 2>runs/demo.log \
		|| { tail -n 20 runs/demo.log >&2; exit 1; }

test: .venv/installed-dev
	$(PYTEST)

quick: .venv/installed-dev
	$(PYTEST) -m "not slow"

# For a machine with an 80 GB GPU and perhaps no network, so it installs and downloads nothing.
# Ten minutes: 3 for the tests and 7 for the benchmark, which runs even if a test fails.
gpu:
	$(call OFFLINE_FOR,180) -m pytest -m gpu $$(grep -l mark.gpu tests/test_*.py); tests=$$?; \
		$(call OFFLINE_FOR,420) tests/bench/images.py --real-size $(ARGS) && exit $$tests

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: .venv/installed-dev

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e '.[dev]'
	touch $@ .venv/installed
