# Everything of the Ascend back end that can be checked without an NPU. Also needs micromamba, for MLIR.

MLIR := .tools/mlir
ASCEND_ENVS := .venv-ascend-023 .venv-ascend-030 .venv-ascend-035
# torch's CPU build is not on PyPI. It comes from pip's local wheels if there are any, else from PyTorch's index.
CPU_TORCH := $(if $(PIP_FIND_LINKS),$(addprefix --find-links ,$(PIP_FIND_LINKS)),--torch-backend cpu)
# vllm-ascend 0.30 comes as source. This builds its Python for an Atlas A2, and leaves out the kernels that need CANN.
PYTHON_ONLY := COMPILE_CUSTOM_KERNELS=0 SOC_VERSION=ascend910b1

# $(call ascend-pytest,ENVIRONMENT,INTERPRET,NAMES). Triton interprets or compiles for a whole process, never both.
ascend-pytest = PATH=$(CURDIR)/$(MLIR)/bin:$$PATH LD_LIBRARY_PATH=$(CURDIR)/$(1)/link-stubs \
	OMP_NUM_THREADS=1 TORCH_DEVICE_BACKEND_AUTOLOAD=0 TRITON_INTERPRET=$(2) \
	$(1)/bin/python -m pytest --confcutdir=tests/ascend -W "ignore:invalid escape sequence" $(3:%=tests/ascend/test_%.py) $(ARGS)

.PHONY: env-ascend test-ascend

env-ascend: env $(ASCEND_ENVS:%=%/.package) $(MLIR)/bin/mlir-opt

test-ascend: env-ascend ## Check the NPU and GPU code without the hardware; ARGS goes to pytest
	$(call ascend-pytest,.venv-ascend-023,0,lowering)
	$(call ascend-pytest,.venv-ascend-035,0,lowering ascend_compiler)
	$(call ascend-pytest,.venv,0,cuda_compiler gpu_attention)
	$(call ascend-pytest,.venv-ascend-023,1,npu kernels tower beside_vllm_ascend quantised)
	$(call ascend-pytest,.venv-ascend-030,1,beside_vllm_ascend quantised recipes)
	$(call ascend-pytest,.venv-ascend-035,1,npu kernels tower beside_vllm_ascend)

$(MLIR)/bin/mlir-opt: | $(UV)
	micromamba create --quiet --yes --prefix $(CURDIR)/$(MLIR) --override-channels -c conda-forge mlir=19 llvm-tools=19

# Python is 3.11, the last for which triton-ascend 3.2.0 is built.
# The pins are also overrides: vLLM's wheel and vllm-ascend ask for different versions of torch.
$(ASCEND_ENVS:%=%/.requirements): .venv-ascend-%/.requirements: \
		scripts/ascend/%.txt scripts/ascend/excludes.txt scripts/ascend/link_stubs.py scripts/ascend.mk pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python 3.11 $(@D)
	$(PYTHON_ONLY) $(UV) pip install --quiet --python $(@D) $(CPU_TORCH) --no-build-isolation-package vllm-ascend \
		--overrides $< --excludes scripts/ascend/excludes.txt -r $< -r pyproject.toml pytest
	$(@D)/bin/python scripts/ascend/link_stubs.py $(@D)/link-stubs
	@# PyPI's torchvision can't load its C++ ops beside the CPU torch, and then fails to register their shapes. None is used.
	cd $(@D)/lib/*/site-packages/torchvision && rm _meta_registrations.py && touch _meta_registrations.py
	touch $@
