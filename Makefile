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

# The environments are not compiled when they are installed, so each import would compile anew.
unexport PYTHONDONTWRITEBYTECODE

PYTEST = NYBL_BUILD=$(abspath $(BUILD)) PYTHONPATH=$(abspath $(BUILD))/python "$$python" -m pytest

.NOTPARALLEL:
.PHONY: run test newest serving lint slow build-all clean

# Builds the library and the command, then checks and times a GEMM. Needs no Python. The first build
# has only the back ends that this machine can use; a finished one keeps those that it has.
run:
	@scripts/install-packages.sh build
	cmake -S . -B $(BUILD) $(if $(wildcard $(BUILD)/nybl),,-DNYBL_USABLE_ONLY=ON) $(CMAKE_FLAGS)
	cmake --build $(BUILD) --target nybl_command
	$(BUILD)/nybl info
	$(BUILD)/nybl gemm

# The C++ and Python tests, and those for the GPU where there is one.
test: build-all
	ctest --test-dir $(BUILD) --parallel $(JOBS) --output-on-failure --no-tests=error
	python="$$(scripts/find-python.sh test)" && $(PYTEST) tests/cmake tests/cli tests/python

# The package's tests with the newest torch and transformers. The binding links neither.
newest: build-all
	python="$$(scripts/find-python.sh newest)" && $(PYTEST) -m 'not once' tests/python

# The plug-ins, inside vLLM and SGLang themselves.
serving: build-all
	scripts/test-serving.sh

lint: build-all
	@scripts/install-packages.sh lint
	scripts/lint.sh

# Sanitizers, other instruction sets, and the packages as a user would install them.
slow: build-all
	@scripts/install-packages.sh slow cache
	scripts/test-builds.sh
	scripts/test-packages.sh

build-all:
	@scripts/install-packages.sh build test
	python="$$(scripts/find-python.sh test)" && cmake -S . -B $(BUILD) -DNYBL_USABLE_ONLY=OFF \
	  -DNYBL_TESTS=ON -DNYBL_BENCHMARKS=ON -DNYBL_PYTHON=ON -DPython_EXECUTABLE="$$python" \
	  $(CMAKE_FLAGS)
	cmake --build $(BUILD)

clean:
	rm -rf $(BUILD) $(BUILD)-sanitize $(BUILD)-simde $(BUILD)-arm $(BUILD)-wheel
