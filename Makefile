# Every target installs what it needs: Python packages into .venv, system packages through apt.
PYTHON ?= python3
# The folder of public data sets that docs/performance.md lists. `make models` and `make losses`
# need it. Without it, `make bench` skips some tables.
DATA ?= data
# ON compiles each layer as one file, which is faster from cold and slower after an edit.
UNITY ?= OFF
FUZZ_SECONDS ?= 1200

BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python
BUILD := build/dev
CONFIGURE = $(BIN)/cmake -S . -G Ninja --log-level=WARNING -DSAMEBITS_TESTS=ON \
    -DSAMEBITS_WERROR=$(WERROR) -DSAMEBITS_UNITY=$(UNITY)
WITH_CLANG := -DCMAKE_CXX_COMPILER=clang++ -DCMAKE_C_COMPILER=clang
# From version 22 on it skips the system's headers, which took most of its time.
CLANG_TIDY ?= clang-tidy-22
CPP_FILES = $(shell find src include bindings bench c examples tests/c tests/cpp tests/fuzz \
    -name '*.h' -o -name '*.cpp' -o -name '*.c')
ARM_ONLY_FILES = $(wildcard src/samebits/kernels/backends/isa_neon*.cpp)
export PATH := $(CURDIR)/$(BIN):$(PATH)
# Without cached bytecode, each of the tests' many processes would compile PyTorch anew.
unexport PYTHONDONTWRITEBYTECODE
# Ninja would look for a job server that make does not hand it, and print an error.
unexport MAKEFLAGS
# ONNX Runtime, a peer in the benchmarks, would report its use over the network.
export ORT_DISABLE_TELEMETRY := 1

.PHONY: demo test bench models losses lint format clean build build-tests build-sanitized
.PHONY: clang-test test-threads test-arm test-no-avx test-gpu fuzz

demo: build
	$(BIN)/python examples/demo.py

test: build-tests .venv/test.stamp
	scripts/need.sh chromium
	$(BUILD)/tests/cpp/samebits_tests --gtest_brief=1
	$(BUILD)/tests/c/c_interface_test
	$(BIN)/pytest --numprocesses=2 --dist=loadfile

# The tests of the training operators' device path, on CUDA. They fail if there is no GPU.
test-gpu: build .venv/test.stamp .venv/gpu.stamp
	SAMEBITS_TEST_DEVICE=cuda XLA_PYTHON_CLIENT_PREALLOCATE=false \
	    JAX_DEFAULT_MATMUL_PRECISION=highest $(BIN)/pytest tests/python/train/test_devices.py

# The sdist, a wheel and a git checkout, each compiled from nothing and run in a clean environment.
test-packages: .venv/build.stamp
	scripts/test_packages.sh

# Like test-packages, but for the wheel alone, made from the objects that are compiled already.
test-wheel: build-tests
	scripts/test_packages.sh $(filter -C%,$(call editable,ON))

# Only the tables that need data use the peers of the bench group, which take long to install.
bench: build .venv/test.stamp $(if $(shell test -d "$(DATA)" && echo yes),.venv/bench.stamp)
	$(BIN)/python bench/run.py --data "$(DATA)" $(BENCH_FLAGS)

models: build .venv/test.stamp
	$(BIN)/python bench/models.py --data "$(DATA)" $(BENCH_FLAGS)

losses: build .venv/test.stamp
	$(BIN)/python bench/training_losses.py --data "$(DATA)"

lint: build-tests .venv/test.stamp .venv/lint.stamp
	scripts/need.sh clang clang-format clang-tidy-22 g++-aarch64-linux-gnu
	$(BIN)/python scripts/check_layers.py $(BUILD)
	$(BIN)/lint-imports --no-cache
	@clang-format --dry-run --Werror $(CPP_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	cp $(BUILD)/bindings/_core.pyi python/samebits/
	$(BIN)/mypy
	$(CONFIGURE) -B build/lint -DSAMEBITS_UNITY=OFF -DSAMEBITS_PYTHON=ON -DSAMEBITS_FUZZ=ON \
	    -DPython_EXECUTABLE=$(CURDIR)/$(BIN)/python $(WITH_CLANG)
	@printf '%s\n' $(filter-out $(ARM_ONLY_FILES) examples/%,$(filter %.cpp,$(CPP_FILES))) \
	    | xargs -n 1 -P "$$(nproc)" $(CLANG_TIDY) --quiet -p build/lint
	$(CLANG_TIDY) --quiet $(ARM_ONLY_FILES) -- -std=c++20 -Isrc -Wall -Wextra \
	    --target=aarch64-linux-gnu -march=armv8.2-a+dotprod+i8mm

format: .venv/lint.stamp
	scripts/need.sh clang-format
	@clang-format -i $(CPP_FILES)
	$(BIN)/ruff check --quiet --select I --fix
	$(BIN)/ruff format

build-sanitized: SANITIZE = -fsanitize=address,undefined -fno-sanitize-recover=all
build-sanitized: .venv/build.stamp
	scripts/need.sh clang libclang-rt-dev libgtest-dev libsimde-dev
	$(CONFIGURE) -B build/clang $(WITH_CLANG) -DSAMEBITS_FUZZ=ON -DCMAKE_BUILD_TYPE=None \
	    -DCMAKE_CXX_FLAGS="-O1 -gline-tables-only -D_GLIBCXX_ASSERTIONS $(SANITIZE)" \
	    -DCMAKE_C_FLAGS="$(SANITIZE)"
	$(BIN)/cmake --build build/clang

# Another compiler must give the same bytes, and the sanitizers must stay silent.
clang-test: build-sanitized
	build/clang/tests/cpp/samebits_tests --gtest_brief=1
	build/clang/tests/c/c_interface_test
	build/clang/tests/fuzz/fuzz_model -verbosity=0 tests/data/*.onnx
	build/clang/tests/fuzz/fuzz_tensors -verbosity=0 tests/data/*.safetensors

# ThreadSanitizer cannot follow a child that starts threads.
test-threads: .venv/build.stamp
	scripts/need.sh clang libclang-rt-dev libgtest-dev libsimde-dev
	$(CONFIGURE) -B build/threads $(WITH_CLANG) -DCMAKE_BUILD_TYPE=None \
	    -DCMAKE_CXX_FLAGS="-gline-tables-only -fsanitize=thread"
	$(BIN)/cmake --build build/threads --target thread_tests
	build/threads/tests/cpp/thread_tests --gtest_brief=1 --gtest_filter='-Fork.*'

# The corpus grows from run to run. An input that fails is left in build/fuzz.
# libFuzzer's entropic schedule is off, because computing it would take most of the time.
fuzz: build-sanitized build/fuzz/corpus
	for name in model tensors; do \
	    build/clang/tests/fuzz/fuzz_$$name build/fuzz/corpus/$$name -artifact_prefix=build/fuzz/ \
	        -max_total_time=$(FUZZ_SECONDS) -timeout=60 -entropic=0 || exit; \
	done

build/fuzz/corpus: | build-tests .venv/test.stamp
	mkdir -p build/fuzz
	$(BIN)/pytest --basetemp build/fuzz/written $(addprefix tests/python/,io nodes passes)
	$(BIN)/python tests/fuzz/seeds.py $@ build/fuzz/written

# One cross build, run as a CPU without the dot product, as one with i8mm, and as one in between.
test-arm: export QEMU_LD_PREFIX = /usr/aarch64-linux-gnu
test-arm: .venv/build.stamp
	scripts/need.sh g++-aarch64-linux-gnu googletest qemu-user
	$(CONFIGURE) -B build/arm --toolchain cmake/aarch64-linux-gnu.cmake \
	    -DSAMEBITS_GTEST_SOURCE=/usr/src/googletest
	$(BIN)/cmake --build build/arm
	$(BIN)/python scripts/check_layers.py build/arm
	printf '%s\n' 'cortex-a53 "neon portable"' \
	    'max,sve=off "neoni8mm neondot neon portable"' \
	    'neoverse-n1 "neondot neon portable" Fingerprint.*' \
	    | xargs -L 1 -P 2 scripts/test_on_cpu.sh build/arm aarch64

# The ordinary build, run as a CPU with no AVX, and as CPUs that lack one thing that avx2 needs.
# With every fused multiply-add in software, the sweeps of the math functions would take too long.
test-no-avx: build-tests
	scripts/need.sh qemu-user
	scripts/test_on_cpu.sh $(BUILD) x86_64 qemu64 portable '*' 'Math.*'
	for feature in avx2 fma f16c xsave; do \
	    scripts/test_on_cpu.sh $(BUILD) x86_64 max,-$$feature portable 'Fingerprint.Is*' || exit; \
	done

# $(call editable,ON) builds what changed, with the C++ tests, and installs it. OFF leaves them out.
editable = $(BIN)/python scripts/install_editable.py -Cbuild-dir=$(BUILD) \
    -Ccmake.define.SAMEBITS_TESTS=$(1) -Ccmake.define.SAMEBITS_WERROR=$(WERROR) \
    -Ccmake.define.SAMEBITS_UNITY=$(UNITY) -Ccmake.args=--log-level=WARNING \
    -Ccmake.define.CMAKE_INSTALL_MESSAGE=NEVER

build: .venv/build.stamp
	@echo "Building samebits; the first time takes a few minutes."
	@$(call editable,OFF)

build-tests: .venv/build.stamp
	scripts/need.sh libgtest-dev libsimde-dev
	$(call editable,ON)

$(BIN)/uv:
	scripts/need.sh g++
	$(PYTHON) -c 'import ensurepip, sysconfig; open(sysconfig.get_path("include") + "/Python.h")' \
	    2>/dev/null || scripts/need.sh python3-venv python3-dev
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/%.stamp: pyproject.toml | $(BIN)/uv
	$(INSTALL) --group $*
	touch $@

clean:
	rm -rf build
