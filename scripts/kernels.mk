# Checks on csrc/ that need a build of their own. They run on x86-64 Linux with gcc.
# test-aarch64 needs Debian's g++-aarch64-linux-gnu and qemu-user; test-older-x86 needs qemu-user; test-gcc11 needs g++-11.

KERNEL_PYTHON := $(CURDIR)/.venv/bin/python
KERNEL_HEADERS := $(wildcard csrc/*/*.h)
# setup.py's flags, with warnings as errors.
KERNEL_FLAGS := -std=c++20 -O3 -ffp-contract=fast -Wall -Werror
ARITHMETIC_SOURCES := $(wildcard csrc/kernels/*.cpp) tests/kernels/check_arithmetic.cpp

.PHONY: test-sanitizers test-gcc11 test-aarch64 test-older-x86

# $(call build-in,FOLDER) builds the package there, and $(call test-in,FOLDER,VARIABLES) runs the property tests on it.
# It is imported before pytest can put the checkout's on the path. A sanitizer's report would be lost with the process
# if pytest captured the file descriptors.
build-in = $(KERNEL_PYTHON) setup.py --quiet build_py --build-lib $(1)/lib build_ext --build-lib $(1)/lib --build-temp $(1)/temp
test-in = cd $(1)/lib && $(2) $(KERNEL_PYTHON) -c \
	"import sys, torch, pytest, vllm_ascend_vit._C as C; assert '$(1)' in C.__file__; sys.exit(pytest.main())" \
	--capture=sys -q $(CURDIR)/tests/kernels/test_properties.py

SANITIZED := build/sanitizers
SANITIZER_FLAGS := -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer
# Python is not built with ASan, so its runtime is preloaded, with the C++ runtime whose `throw` it wraps.
SANITIZER_RUNTIME = $(foreach library,libasan.so libstdc++.so,$(shell $(CXX) -print-file-name=$(library)))

# Python never frees everything, hence no leak check.
test-sanitizers: env ## Run the kernels' property tests under AddressSanitizer and UBSan
	CFLAGS="$(SANITIZER_FLAGS)" CXXFLAGS="$(SANITIZER_FLAGS)" LDFLAGS="$(SANITIZER_FLAGS)" $(call build-in,$(SANITIZED))
	nm -D $(SANITIZED)/lib/vllm_ascend_vit/_C.abi3.so | grep -c __asan_report
	$(call test-in,$(SANITIZED),LD_PRELOAD="$(SANITIZER_RUNTIME)" ASAN_OPTIONS=detect_leaks=0)

test-gcc11: env ## Build with g++ 11, which vllm-ascend's images have, and run the kernels' property tests
	CC=gcc-11 CXX=g++-11 $(call build-in,build/gcc11)
	readelf --string-dump=.comment build/gcc11/lib/vllm_ascend_vit/_C.abi3.so | grep 'GCC: .* 11\.'
	$(call test-in,build/gcc11)

# The bindings are compiled but not linked, which would take an Arm libtorch.
build/aarch64/csrc/bindings/%.o: BINDING_FLAGS = -DTORCH_TARGET_VERSION=0x020a000000000000 $(shell $(KERNEL_PYTHON) -c \
	"import sysconfig as s; print('-isystem', s.get_path('platlib') + '/torch/include', '-isystem', s.get_path('include'))")

build/aarch64/%.o: %.cpp $(KERNEL_HEADERS) | env
	@mkdir -p $(@D)
	aarch64-linux-gnu-g++ $(KERNEL_FLAGS) $(BINDING_FLAGS) -c $< -o $@

build/aarch64/check_arithmetic: $(ARITHMETIC_SOURCES:%.cpp=build/aarch64/%.o)
	aarch64-linux-gnu-g++ -static $^ -o $@

test-aarch64: build/aarch64/check_arithmetic $(patsubst %.cpp,build/aarch64/%.o,$(wildcard csrc/bindings/*.cpp)) ## Cross-compile csrc/ for Arm and run the kernels under qemu
	qemu-aarch64 -cpu cortex-a72 $< portable
	aarch64-linux-gnu-objdump -dC build/aarch64/csrc/kernels/build_portable.o | $(KERNEL_PYTHON) tests/kernels/check_neon.py

build/x86_64/check_arithmetic: $(ARITHMETIC_SOURCES) $(KERNEL_HEADERS)
	@mkdir -p $(@D)
	$(CXX) $(KERNEL_FLAGS) $(ARITHMETIC_SOURCES) -o $@

# A wide instruction that leaked into a narrower build would be illegal on these CPUs.
test-older-x86: build/x86_64/check_arithmetic ## Run the kernels on emulated CPUs without AVX-512 and without AVX
	qemu-x86_64 -cpu max,-avx512f $< avx2
	qemu-x86_64 -cpu Nehalem $< portable
