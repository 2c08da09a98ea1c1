# Each target installs what it needs, and works offline when that is there already.

BUILD ?= build
JOBS ?= $(shell nproc)
# Used as it is if it has the packages; if not, it makes VENV.
PYTHON ?= python3
VENV ?= .venv
CMAKE_FLAGS ?=

export BUILD JOBS PYTHON VENV CMAKE_FLAGS
export CMAKE_GENERATOR ?= Ninja
export CMAKE_BUILD_PARALLEL_LEVEL = $(JOBS)

.NOTPARALLEL:
.PHONY: run test lint slow build-all clean

# Builds the library and the command, then checks and times a GEMM. Needs no Python.
run:
	@scripts/install-packages.sh build
	cmake -S . -B $(BUILD) $(CMAKE_FLAGS)
	cmake --build $(BUILD) --target nybl_command
	$(BUILD)/nybl info
	$(BUILD)/nybl gemm

# The C++ and Python tests, and those for the GPU where there is one.
test: build-all
	ctest --test-dir $(BUILD) --parallel $(JOBS) --output-on-failure --no-tests=error
	NYBL_BUILD=$(abspath $(BUILD)) PYTHONPATH=$(abspath $(BUILD))/python \
	  "$$(scripts/find-python.sh test)" -m pytest tests/cli tests/python

lint: build-all
	@scripts/install-packages.sh lint
	scripts/lint.sh

# Sanitizers, other instruction sets, and the packages as a user would install them.
slow: build-all
	@scripts/install-packages.sh slow
	scripts/test-builds.sh
	scripts/test-packages.sh

build-all:
	@scripts/install-packages.sh build test
	python="$$(scripts/find-python.sh test)" && cmake -S . -B $(BUILD) -DNYBL_TESTS=ON \
	  -DNYBL_BENCHMARKS=ON -DNYBL_PYTHON=ON -DPython_EXECUTABLE="$$python" $(CMAKE_FLAGS)
	cmake --build $(BUILD)

clean:
	rm -rf $(BUILD) $(BUILD)-sanitize $(BUILD)-simde $(BUILD)-arm $(BUILD)-wheel
