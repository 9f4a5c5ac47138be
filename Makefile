# Every target installs what it needs: Python packages into .venv, system packages through apt.
PYTHON ?= python3
# A folder with stsb-dev.csv, for `make bench` and `make models`; see docs/performance.md.
DATA ?= ../shared/data

BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python
BUILD := build/dev
CPP_FILES = $(shell find src bindings tests -name '*.h' -o -name '*.cpp')
ARM_ONLY_FILES = $(wildcard src/samebits/kernels/isa_neon*.cpp)
export PATH := $(CURDIR)/$(BIN):$(PATH)
# ONNX Runtime, a peer in the benchmarks, would report its use over the network.
export ORT_DISABLE_TELEMETRY := 1

.PHONY: demo test bench models losses lint format clang-test test-arm test-no-avx build build-tests clean

demo: build
	$(BIN)/python examples/demo.py

test: build-tests .venv/test.stamp
	scripts/need.sh chromium
	$(BUILD)/tests/cpp/samebits_tests --gtest_brief=1
	$(BIN)/pytest

# The sdist, a wheel and a git checkout, each compiled from nothing and run in a clean environment.
test-packages: .venv/build.stamp
	scripts/test_packages.sh

# The wheel alone, from what is compiled already.
test-wheel: build-tests
	scripts/test_packages.sh $(filter -C%,$(call editable,ON))

bench: build .venv/test.stamp .venv/bench.stamp
	$(BIN)/python bench/run.py --data "$(DATA)" $(BENCH_FLAGS)

models: build .venv/test.stamp
	$(BIN)/python bench/models.py --data "$(DATA)" $(BENCH_FLAGS)

losses: build .venv/test.stamp
	$(BIN)/python bench/training_losses.py "$(DATA)/shakespeare.txt"

lint: build-tests .venv/test.stamp .venv/lint.stamp
	scripts/need.sh clang-format clang-tidy g++-aarch64-linux-gnu
	$(BIN)/python scripts/check_layers.py $(BUILD)
	@clang-format --dry-run --Werror $(CPP_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	@printf '%s\n' $(filter-out $(ARM_ONLY_FILES),$(filter %.cpp,$(CPP_FILES))) \
	    | xargs -n 1 -P "$$(nproc)" clang-tidy --quiet -p $(BUILD)
	clang-tidy --quiet $(ARM_ONLY_FILES) -- -std=c++20 -Isrc -Wall -Wextra \
	    --target=aarch64-linux-gnu -march=armv8.2-a+dotprod

format: .venv/lint.stamp
	scripts/need.sh clang-format
	@clang-format -i $(CPP_FILES)
	$(BIN)/ruff check --quiet --select I --fix
	$(BIN)/ruff format

# Another compiler must give the same bytes, and the sanitizers must stay silent.
clang-test: .venv/build.stamp
	scripts/need.sh clang libclang-rt-dev libgtest-dev libsimde-dev
	$(BIN)/cmake -S . -B build/clang -G Ninja -DCMAKE_CXX_COMPILER=clang++ -DSAMEBITS_TESTS=ON \
	    -DSAMEBITS_WERROR=ON -DCMAKE_CXX_FLAGS="-fsanitize=undefined -fno-sanitize-recover=all"
	$(BIN)/cmake --build build/clang
	build/clang/tests/cpp/samebits_tests --gtest_brief=1

# One cross build, run as a CPU without the dot product and as one with it.
test-arm: export QEMU_LD_PREFIX = /usr/aarch64-linux-gnu
test-arm: .venv/build.stamp
	scripts/need.sh g++-aarch64-linux-gnu googletest qemu-user
	$(BIN)/cmake -S . -B build/arm -G Ninja --toolchain cmake/aarch64-linux-gnu.cmake \
	    -DSAMEBITS_TESTS=ON -DSAMEBITS_WERROR=$(WERROR) -DSAMEBITS_GTEST_SOURCE=/usr/src/googletest
	$(BIN)/cmake --build build/arm
	$(BIN)/python scripts/check_layers.py build/arm
	printf '%s\n' 'cortex-a53 "neon portable"' 'neoverse-n1 "neondot neon portable"' \
	    | xargs -L 1 -P 2 scripts/test_on_cpu.sh build/arm aarch64

# The ordinary build, run as a CPU with no AVX, and as CPUs that lack one thing that avx2 needs.
# With every fused multiply-add in software, the sweeps of the math functions would take too long.
test-no-avx: build-tests
	scripts/need.sh qemu-user
	scripts/test_on_cpu.sh $(BUILD) x86_64 qemu64 portable '*' 'Math.*'
	for feature in avx2 fma f16c xsave; do \
	    scripts/test_on_cpu.sh $(BUILD) x86_64 max,-$$feature portable 'Fingerprint.Is*' || exit; \
	done

# $(call editable,ON or OFF): builds what changed, with or without the tests, and installs it.
editable = $(INSTALL) --no-build-isolation --reinstall-package samebits --editable . \
    -Cbuild-dir=$(BUILD) -Ccmake.define.SAMEBITS_TESTS=$(1) -Ccmake.define.SAMEBITS_WERROR=$(WERROR)

build: .venv/build.stamp
	@echo "Building samebits; the first time takes a few minutes."
	$(call editable,OFF)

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
