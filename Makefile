PYTHON ?= python3
VENV ?= .venv
MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
PROMPT ?= Explain in three sentences what a mixture-of-experts language model is.

BIN := $(VENV)/bin
WHEELS := build/wheels
SOURCES := native:orchestrator:worker
PACKAGED := pyproject.toml numoe native orchestrator worker deploy/windows
FORMATTED_C := $(shell find native/csrc tests/native tests/amxsim -name '*.[ch]')
export MODEL PROMPT

# pip then compiles only this CPU's kernels when it installs the checkout. Targets that need all depend on `kernels`.
export NUMOE_BUILD_THIS_CPU := 1

.PHONY: run kernels this-cpus-kernels test pytest tools lint format bench fuzz wheels windows hardware-check proto schema dashboard

run: this-cpus-kernels $(VENV)/installed
	$(BIN)/numoe run -m "$$MODEL" -p "$$PROMPT" -n 200 $(ARGS)

# These two always run, because only compile.py knows what the library has and what this CPU needs.
kernels: $(VENV)/made
	$(BIN)/python native/compile.py

this-cpus-kernels: $(VENV)/made
	@$(BIN)/python native/compile.py --this-cpu

# The stages keep two cores busy, with one pip at a time.
test:
	$(MAKE) -j3 --output-sync kernels $(VENV)/dev-installed tools
	$(MAKE) $(VENV)/installed
	$(MAKE) -j2 lint pytest

pytest: kernels $(VENV)/dev-installed $(VENV)/installed
	$(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

tools:
	tests/install-tools.sh

test lint: export CFLAGS := -Werror
lint: kernels $(VENV)/dev-installed $(VENV)/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror $(FORMATTED_C)
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/windows $(wildcard numoe/platform/*.py numoe/platform/windows/*.py)
	$(BIN)/lint-imports

format: $(VENV)/dev-installed
	$(BIN)/ruff check --fix-only --quiet
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(FORMATTED_C)

bench: kernels $(VENV)/installed
	$(BIN)/python -m benchmarks.compare $(ARGS)

fuzz: kernels $(VENV)/dev-installed $(VENV)/installed
	$(BIN)/pip install --quiet --group fuzz
	$(BIN)/python -m fuzz $(ARGS)

windows: build/windows/made

build/windows/made: $(VENV)/made $(shell find $(PACKAGED) -type f ! -name '*.pyc' ! -name 'libnumoe.*' ! -name '_declarations.py')
	PYTHONPATH=. $(BIN)/python deploy/windows/package.py
	touch $@

# These are for a machine that has no network. WHEELS_PYTHON is its Python's version.
wheels: $(VENV)/made
	rm -rf $(WHEELS)
	mkdir -p $(WHEELS)
	$(BIN)/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' \
		> $(WHEELS)/requirements.txt
	$(BIN)/pip download --quiet --only-binary :all: --dest $(WHEELS) $(if $(WHEELS_PYTHON),--python-version $(WHEELS_PYTHON)) \
		setuptools -r $(WHEELS)/requirements.txt

ifeq ($(wildcard $(WHEELS)/*.whl),)
# Where nothing can be installed, it makes do with the packages that $(PYTHON) has.
hardware-check:
	-$(MAKE) $(VENV)/gpu-installed
	python=$$([ -e $(VENV)/installed ] && echo $(BIN)/python || echo $(PYTHON)); $$python native/compile.py && \
		PYTHONPATH=$(SOURCES) $$python -m benchmarks.hardware_check $(ARGS)
else
# The wheels are unpacked beside the packages of $(PYTHON), which has torch and triton.
hardware-check: export PYTHONPATH := $(abspath $(WHEELS)-unpacked):$(SOURCES)
hardware-check:
	rm -rf $(WHEELS)-unpacked
	$(PYTHON) -m pip install --quiet --no-index --no-deps --target $(WHEELS)-unpacked $(WHEELS)/*.whl
	$(PYTHON) native/compile.py
	$(PYTHON) -m benchmarks.hardware_check --no-peer --minutes 7 $(ARGS)
endif

proto: $(VENV)/dev-installed
	PATH="$(abspath $(BIN)):$$PATH" python -m grpc_tools.protoc -Iproto --python_out=. --grpc_python_out=. \
		--mypy_out=quiet:. --mypy_grpc_out=quiet:. proto/numoe/v1/*.proto

schema: $(VENV)/installed
	$(BIN)/python -c 'from numoe_orchestrator.config.deployment_writer import schema_text; print(schema_text(), end="")' \
		> deploy/deployment.schema.json

dashboard: $(VENV)/dev-installed
	$(BIN)/python deploy/grafana/dashboard.py > deploy/grafana/dashboard.json

$(VENV)/made: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --upgrade pip setuptools cffi
	touch $@

$(VENV)/installed: $(VENV)/made
	$(BIN)/pip install --quiet --editable .
	$(BIN)/python -m compileall -q numoe native orchestrator worker
	touch $@

$(VENV)/dev-installed: $(VENV)/made
	$(BIN)/pip install --quiet --group dev
	touch $@

$(VENV)/gpu-installed: $(VENV)/installed
	$(if $(wildcard /dev/nvidia0 /dev/dxg),$(BIN)/pip install --quiet --editable '.[cuda]')
	$(if $(wildcard /dev/nvidia0 /dev/dxg /dev/dri),$(BIN)/pip install --quiet --editable '.[webgpu]')
	touch $@
