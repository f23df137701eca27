# `make demo` and `make test` set everything up in .venv and build/. They need Python 3.10 or later and a C++20
# compiler with OpenMP, and they build the GPU kernels if they find nvcc.

PYTHON ?= python3
VENV := $(CURDIR)/.venv
export PATH := $(VENV)/bin:$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(shell nproc)

.PHONY: demo test lint format install package-test sanitize clean

demo: install
	$(VENV)/bin/python examples/demo.py

test: install
	$(VENV)/bin/ctest --test-dir build/dev --output-on-failure
	$(VENV)/bin/pytest

NATIVE = $(shell git ls-files -co --exclude-standard '*.h' '*.cpp' '*.cuh' '*.cu')

lint: install
	$(VENV)/bin/clang-format --dry-run --Werror $(NATIVE)
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/ruff check
	$(VENV)/bin/mypy
	$(VENV)/bin/python -c "import json; print(*(c['file'] for c in json.load(open('build/dev/compile_commands.json'))), sep='\n')" \
	  | grep '^$(CURDIR)/\(src\|tests\|examples\|benchmarks\)/.*\.cpp$$' | sort -u \
	  | xargs -P $(CMAKE_BUILD_PARALLEL_LEVEL) -n 1 $(VENV)/bin/clang-tidy --quiet -p build/dev

format: $(VENV)/ready
	$(VENV)/bin/clang-format -i $(NATIVE)
	$(VENV)/bin/ruff format

package-test: install
	tests/package.sh

sanitize: $(VENV)/ready
	tests/sanitize_host.sh

install: $(VENV)/ready
	$(VENV)/bin/uv pip install --quiet --python $(VENV) --no-build-isolation --reinstall-package blockscale --editable . \
	  -Cbuild-dir=build/dev -Ccmake.define.BLOCKSCALE_TESTS=ON -Ccmake.define.CMAKE_EXPORT_COMPILE_COMMANDS=ON

$(VENV)/ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet uv
	$(VENV)/bin/uv pip install --python $(VENV) --requirements pyproject.toml --group dev
	touch $@

clean:
	rm -rf .venv build dist
