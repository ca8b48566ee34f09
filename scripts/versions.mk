# Any release of vLLM, in an environment of its own. One that has no lock file is resolved when it is built.

.PHONY: test-version

VERSION_ENV := .venv-vllm-$(VLLM)
VERSION_LOCK := $(shell grep -lE '^vllm==$(VLLM)( |$$)' requirements/vllm*.txt)
# Releases up to 0.30 set no upper bound, and with a much later transformers their own video processing fails.
WITH ?= $(if $(filter 0.2% 0.30.%,$(VLLM)),'transformers<5.15')

ifneq ($(filter test-version,$(MAKECMDGOALS)),)
$(if $(VLLM),,$(error name a release, as in: make test-version VLLM=0.30.0))
endif

test-version: env $(VERSION_ENV)/.package ## Compare a two-rank server with stock on VLLM=X.Y.Z; WITH adds pins, PYTHON picks one
	TEST_VLLM=$(VLLM) $(BIN)/python -m pytest tests/serving/check_version.py $(ARGS)
	$(VERSION_ENV)/bin/python -m pytest tests/preprocessing $(ARGS)

$(VERSION_ENV)/.requirements: requirements/common.in requirements/gpu-only.txt tests/stand_in/pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) $(@D)
	$(UV) pip install --quiet --python $(@D) --excludes requirements/gpu-only.txt \
		vllm==$(VLLM) $(WITH) $(VERSION_LOCK:%=--constraints %) -r requirements/common.in -r pyproject.toml
	$(UV) pip install --quiet --python $(@D) --no-build-isolation --editable tests/stand_in
	touch $@
