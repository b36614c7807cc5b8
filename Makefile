# Each target installs what it needs into .venv.
PYTHON ?= python3
BIN := .venv/bin

# llama-cpp-python compiles when it is installed. Only the libraries that slmgate loads are built.
export CMAKE_ARGS ?= -DLLAVA_BUILD=OFF "-DCMAKE_PROJECT_INCLUDE=$(CURDIR)/llama-cpp.cmake"
# pip compiles nothing below, so Python must keep what it compiles.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo demo-gguf test quick floors lint benchmarks
.PRECIOUS: .venv/with-%

demo: .venv/with-transformers
	$(BIN)/slmgate demo

demo-gguf: .venv/with-build
	$(BIN)/slmgate demo --gguf

# Two processes share the cores, so a thread that waits for work must not spin.
PYTEST := OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses 2 --dist loadfile

test: .venv/with-dev
	$(PYTEST)

# The tests that need no model, compiler, browser or cluster, and do not start slmgate as a process.
quick: .venv/with-quick
	$(PYTEST) -m "not weights and not slow"

# The same tests, with the lowest version that pyproject.toml allows for each of the core's dependencies.
floors: $(BIN)/pip
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip compile --quiet --resolution lowest-direct --no-deps pyproject.toml > .venv/floors.txt
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv/floors
	$(BIN)/uv pip install --quiet --python .venv/floors --constraint .venv/floors.txt --editable ".[quick]"
	.venv/floors/bin/pytest --numprocesses 2 --dist loadfile -m "not weights and not slow"

lint: .venv/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmarks: .venv/with-dev
	$(BIN)/python -m benchmarks

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# Python compiles the few modules that it imports sooner than pip compiles all of torch.
.venv/with-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --disable-pip-version-check --constraint constraints.txt --editable ".[$*]"
	@touch $@
