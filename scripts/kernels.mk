# Checks on csrc/ that need a build of their own. They run on x86-64 Linux with gcc.
# test-aarch64 needs Debian's g++-aarch64-linux-gnu and qemu-user; test-older-x86 needs qemu-user.

KERNEL_PYTHON := $(CURDIR)/.venv/bin/python
KERNEL_HEADERS := $(wildcard csrc/*/*.h)
# setup.py's flags, with warnings as errors.
KERNEL_FLAGS := -std=c++20 -O3 -ffp-contract=fast -Wall -Werror
ARITHMETIC_SOURCES := $(wildcard csrc/kernels/*.cpp) tests/kernels/check_arithmetic.cpp

.PHONY: test-sanitizers test-aarch64 test-older-x86

SANITIZED := build/sanitizers
SANITIZER_FLAGS := -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer
# Python is not built with ASan, so its runtime is preloaded, with the C++ runtime whose `throw` it wraps.
SANITIZER_RUNTIME = $(foreach library,libasan.so libstdc++.so,$(shell $(CXX) -print-file-name=$(library)))

# The sanitised package is imported before pytest can put the checkout's on the path. Python never frees everything,
# hence no leak check; a report would be lost with the process if pytest captured the file descriptors.
test-sanitizers: env ## Run the kernels' property tests under AddressSanitizer and UBSan
	CFLAGS="$(SANITIZER_FLAGS)" CXXFLAGS="$(SANITIZER_FLAGS)" LDFLAGS="$(SANITIZER_FLAGS)" $(KERNEL_PYTHON) setup.py \
		--quiet build_py --build-lib $(SANITIZED)/lib build_ext --build-lib $(SANITIZED)/lib --build-temp $(SANITIZED)/temp
	nm -D $(SANITIZED)/lib/vllm_ascend_vit/_C.abi3.so | grep -c __asan_report
	cd $(SANITIZED)/lib && LD_PRELOAD="$(SANITIZER_RUNTIME)" ASAN_OPTIONS=detect_leaks=0 $(KERNEL_PYTHON) -c \
		"import sys, torch, pytest, vllm_ascend_vit._C as C; assert '$(SANITIZED)' in C.__file__; sys.exit(pytest.main())" \
		--capture=sys -q $(CURDIR)/tests/kernels/test_properties.py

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
