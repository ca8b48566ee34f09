# Needs the Python of .python-version, make and a C++ compiler. All else is installed inside this folder.

UV := .tools/bin/uv
# The newest for which vLLM's torch is built.
PYTHON := $(file < .python-version)
BIN := .venv/bin
EDITABLE := build/editable
CXX_SOURCES := $(shell find csrc -name '*.cpp' -o -name '*.h')
CXX_FORMATTED := $(CXX_SOURCES) $(wildcard benchmarks/*.cpp tests/kernels/*.cpp)

# A server starts twice as fast once Python has cached its bytecode.
unexport PYTHONDONTWRITEBYTECODE
export PATH := $(CURDIR)/$(BIN):$(PATH)

.DEFAULT_GOAL := help
.PHONY: help env env-vllm023 demo test test-serving test-commands test-rest lint format lock clean

help: ## List these targets
	@grep -hE '^[a-z0-9-]+:.*## ' $(MAKEFILE_LIST) | sed 's/:.*## /\t/' | expand -t 16

env: .venv/.package ## Build .venv: the package, vLLM 0.36, its CPU stand-in and the tools

env-vllm023: .venv-vllm023/.package ## Build .venv-vllm023: the package and the stand-in on vLLM 0.23

demo: env ## Serve a test model on two ranks and ask it about a picture
	$(BIN)/python -m examples.demo

test: env env-vllm023 ## Run the tests; ARGS goes to pytest, as in ARGS=tests/serving
ifdef ARGS
	$(BIN)/python -m pytest $(ARGS)
else
	@$(MAKE) --no-print-directory --jobs=3 --output-sync=target test-serving test-commands test-rest
endif

# Each of these keeps about one core busy, and they share no server or ranks.
test-serving: env env-vllm023
	$(BIN)/python -m pytest tests/serving

test-commands: env env-vllm023
	$(BIN)/python -m pytest tests/cli
	.venv-vllm023/bin/python -m pytest tests/preprocessing

test-rest: env
	$(BIN)/python -m pytest --ignore=tests/serving --ignore=tests/cli

lint: .venv/.requirements ## Check style, types and the order of imports
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/clang-format --dry-run --Werror $(CXX_FORMATTED)

format: .venv/.requirements ## Fix what lint can fix by itself
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CXX_FORMATTED)

lock: | $(UV) ## Pin requirements/*.txt again after a change to requirements/*.in or the dependencies; ARGS=-U upgrades
	for name in vllm036 vllm030 vllm023; do \
		$(UV) pip compile --quiet $(ARGS) --universal --python-version 3.11 --no-annotate --custom-compile-command 'make lock' \
			--excludes requirements/gpu-only.txt pyproject.toml requirements/$$name.in -o requirements/$$name.txt || exit; \
	done

clean: ## Remove the environments and all that was built
	rm -rf .tools .venv .venv-* build vllm_ascend_vit/*.so

$(UV):
	python3 -m venv .tools
	.tools/bin/pip install --quiet uv==0.14.1

.venv/.requirements: requirements/vllm036.txt
.venv-vllm023/.requirements: requirements/vllm023.txt
.venv/.requirements .venv-vllm023/.requirements: tests/stand_in/pyproject.toml .python-version | $(UV)
	$(UV) venv --quiet --clear --python $(PYTHON) $(@D)
	$(UV) pip install --quiet --python $(@D) --no-deps -r $(filter %.txt,$^)
	$(UV) pip install --quiet --python $(@D) --no-build-isolation --editable tests/stand_in
	touch $@

# The C++ is compiled once, in place. It uses LibTorch's stable ABI, so the same editable wheel serves both environments.
$(EDITABLE)/.built: setup.py pyproject.toml $(CXX_SOURCES) | .venv/.requirements
	rm -rf $(@D) && mkdir -p $(@D)
	@echo "Compiling the C++ operators"
	@$(BIN)/python -c 'from setuptools import build_meta; build_meta.build_editable("$(@D)")' > $(@D)/log 2>&1 \
		|| { cat $(@D)/log; exit 1; }
	touch $@

%/.package: %/.requirements $(EDITABLE)/.built scripts/fewer_collections.pth
	$(UV) pip install --quiet --python $* --no-deps --reinstall $(EDITABLE)/*.whl
	cp scripts/fewer_collections.pth $*/lib/python*/site-packages/
	touch $@

include $(wildcard scripts/*.mk)
