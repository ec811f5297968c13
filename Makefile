# Every target installs what it needs into .venv. `make install EXTRAS=gcs,finetune` adds extras.
# On Linux without a GPU, `make install TORCH=cpu` leaves out torch's gigabytes of CUDA libraries.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --python $(BIN)/python --compile-bytecode -c constraints.txt
INSTALL += $(if $(TORCH),--torch-backend $(TORCH))

.PHONY: install demo test test-fast gpu-check lint docs chaos bench interop check-postgres check-compose check-pretrained check-12b check-tpu-install check-lowest constraints

install: .venv/installed
ifdef EXTRAS
	$(INSTALL) -e '.[$(EXTRAS)]'
endif

demo: .venv/installed
	$(BIN)/tessera demo

test: .venv/installed-dev
	@$(BIN)/python -m compileall -q flows tasks models infra # Tests start hundreds of processes.
	$(BIN)/pytest -n 3

test-fast: .venv/installed-dev
	$(BIN)/pytest -n 2 -m "not slow"

# For a machine that has torch and a GPU, so it installs nothing. ARGS may name parts, or --rehearse.
gpu-check:
	$(if $(wildcard .venv/installed-dev),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu_check $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Writes the pages of commands and of settings, which are made from the code.
docs: .venv/installed
	$(BIN)/python -m flows.reference

bench: .venv/installed-dev
	$(BIN)/python -m benchmarks --json

chaos: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist load -v tests/flows/check_chaos.py

check-postgres: .venv/installed-dev
	$(BIN)/pytest tests/flows/check_postgres.py

check-compose: .venv/installed-dev
	$(BIN)/pytest tests/serving/check_compose.py

check-pretrained: .venv/installed-dev
	$(BIN)/pytest -v tests/published/check_real.py

interop: .venv/installed-dev
	tests/interop/run

check-12b: .venv/installed-dev
	$(BIN)/python -m benchmarks.compilation 12b

check-tpu-install: .venv/installed-dev
	$(BIN)/pytest tests/tpu/check_install.py

# The fast tests, with the oldest versions that pyproject.toml allows, in an environment of their own.
# The tools of the tests have no bounds, so they are the newest that go with those versions.
LOWEST ?= /tmp/tessera-lowest
check-lowest: $(BIN)/uv
	$(BIN)/uv venv -q --clear --python $(BIN)/python $(LOWEST)
	$(BIN)/uv pip compile -q pyproject.toml --python $(LOWEST) --resolution lowest-direct \
		$(addprefix --extra ,finetune heic postgres s3 tpu wandb) -o $(LOWEST)/lowest.txt
	$(BIN)/uv pip install --python $(LOWEST) $(if $(TORCH),--torch-backend $(TORCH)) \
		-c $(LOWEST)/lowest.txt -e '.[dev]'
	$(LOWEST)/bin/pytest -m "not slow" $(ARGS)

# Pins what pyproject.toml has gained, for every platform, and keeps the other pins.
constraints: $(BIN)/uv
	$(BIN)/uv pip compile -q pyproject.toml --all-extras --universal --python-version 3.11 \
		--no-annotate --no-header -o constraints.txt

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 13))' || { \
		echo "Tessera needs Python 3.11 to 3.13, and $(PYTHON) is $$($(PYTHON) -V 2>&1)."; \
		echo "Get one with 'brew install python@3.12', 'apt install python3.12-venv' or"; \
		echo "'uv python install 3.12', then run: make $(MAKECMDGOALS) PYTHON=python3.12"; \
		exit 1; } >&2
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -c constraints.txt uv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) -e .
	@touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) -e '.[dev]'
	@touch $@ .venv/installed
