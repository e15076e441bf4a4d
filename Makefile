# uv provides the interpreter in .python-version and the packages in uv.lock. Without uv on PATH, it is installed here.
UV := $(or $(shell command -v uv),.tools/bin/uv)
RUN := $(UV) run --locked
# Without cached bytecode, every process that a test starts would compile PyTorch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint docs

demo: $(UV)
	$(RUN) --no-dev ttafit demo

test: lint .tools/kserve/installed
	OMP_NUM_THREADS=1 $(RUN) pytest -n 2 --dist loadfile

lint: $(UV)
	$(RUN) ruff check
	$(RUN) ruff format --check
	$(RUN) lint-imports
	$(RUN) mypy

docs: $(UV)
	$(RUN) python docs/generate_api.py

.tools/bin/uv:
	python3 -m pip install --quiet --no-warn-script-location --target .tools uv

# The tests run against KServe's own server, whose version constraints conflict with the project's.
.tools/kserve/installed: | $(UV)
	$(UV) venv --quiet --clear .tools/kserve
	$(UV) pip install --quiet --python .tools/kserve "kserve>=0.21"
	touch $@
