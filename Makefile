# Every target sets up what it needs, in .venv.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --no-compile --disable-pip-version-check --constraint constraints.txt

.PHONY: run test lint proto bench

run: .venv/run.stamp
	$(BIN)/trimaran examples build/model_repository
	exec $(BIN)/trimaran serve --model-repository=build/model_repository $(ARGS)

# A test whose outside program could not be installed skips and says why.
# The downloads come first, so that ISOLATE may name a command that runs the tests with no network.
test: .venv/dev.stamp
	-scripts/install-peers
	$(BIN)/trimaran examples build/model_repository
	$(ISOLATE) $(BIN)/pytest --numprocesses=2 --dist=loadfile $(ARGS)

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

proto: .venv/dev.stamp
	$(BIN)/python scripts/generate_proto.py

bench: .venv/dev.stamp
	scripts/install-peers triton h2load
	$(BIN)/python -m load_tests.compare $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Trimaran needs Python 3.11 or later: run make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/run.stamp: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing Trimaran into .venv"
	$(INSTALL) --editable '.[onnx]'
	@touch $@

.venv/dev.stamp: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing Trimaran and its test tools into .venv"
	$(INSTALL) --editable '.[onnx,dev]'
	@touch $@ .venv/run.stamp
