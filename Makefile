# Each target sets up the virtual environment that it needs.
PYTHON ?= python3
TORCH ?= torch==2.13.0
TORCHVISION ?= torchvision==0.28.0
BIN := .venv/bin
WEED := build/seaweedfs/bin/weed
unexport PYTHONDONTWRITEBYTECODE
PYTEST := -m pytest -n 2 --dist loadfile

.PHONY: demo test test-all test-cpu test-xla test-cuda test-cluster test-stores test-slow fuzz lint docs bench clean

demo: .venv/.ready
	$(BIN)/core run --accelerator cpu --devices 2 examples/digits.py

test: test-cpu test-xla

# All that needs no GPU.
test-all: test test-cluster test-stores test-slow

test-slow: .venv/.ready .venv-xla/.ready $(WEED)
	tests/cluster/install.sh
	$(BIN)/python -m pytest -n 2 --slow -m slow
	$(BIN)/python -m pytest --slow -m slow tests/cluster tests/stores
	.venv-xla/bin/python -m pytest -n 2 --slow -m slow tests/xla

# Draws training loops and compares them with plain PyTorch. It prints its seed: give that as SEED to repeat a run.
PROGRAMS ?= 5000
SEED ?= $(shell date +%s)
fuzz: .venv/.ready
	$(BIN)/python -m pytest -s tests/fuzz --programs $(PROGRAMS) --program-seed $(SEED)

test-cpu: .venv/.ready
	$(BIN)/python $(PYTEST)

test-xla: .venv-xla/.ready
	.venv-xla/bin/python $(PYTEST) tests/xla

# Needs root. Slurm and MPI run inside namespaces that the tests make and remove.
test-cluster: .venv/.ready $(WEED)
	tests/cluster/install.sh
	$(BIN)/python $(PYTEST) tests/cluster

# Starts an S3 server on loopback.
test-stores: .venv/.ready $(WEED)
	$(BIN)/python -m pytest tests/stores

$(WEED):
	@command -v micromamba || { echo "The S3 server comes from conda-forge: install micromamba first." >&2; exit 1; }
	micromamba create --quiet --yes --prefix $(CURDIR)/build/seaweedfs --channel conda-forge seaweedfs

# Needs a GPU, and a CUDA build of torch.
test-cuda: .venv-cuda/.ready
	.venv-cuda/bin/python -m pytest --require-gpu tests/cuda/test_gpu.py

lint: .venv/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=plugins_xla/src $(BIN)/lint-imports --no-cache

docs: .venv/.ready
	$(BIN)/mkdocs build --strict

# Prints the tables of docs/performance.md, and draws its plot into build/.
bench: export BENCH_RESULTS := build/bench.jsonl
bench: export PYTHONPATH := tests
bench: .venv-bench/.ready .venv-xla/.ready
	mkdir -p build && rm -f $(BENCH_RESULTS)
	.venv-bench/bin/python benchmarks/commands.py
	.venv-bench/bin/python benchmarks/steps.py
	.venv-bench/bin/core run --accelerator cpu --devices 2 benchmarks/steps.py
	for mesh in tensor=2 replicate=2,shard=2 shard=2,tensor=2; do \
		.venv-bench/bin/core run --accelerator cpu --mesh $$mesh benchmarks/meshes.py || exit 1; done
	.venv-bench/bin/python benchmarks/exact.py
	.venv-bench/bin/core run --accelerator cpu --devices 2 benchmarks/exact.py
	.venv-bench/bin/python benchmarks/scale.py
	.venv-bench/bin/python benchmarks/checkpoints.py
	PJRT_DEVICE=CPU TPU_SKIP_MDS_QUERY=1 .venv-xla/bin/python benchmarks/xla_step.py
	.venv-bench/bin/python benchmarks/report.py $(BENCH_RESULTS) build/performance.png

clean:
	rm -rf .venv .venv-* build dist site

# tests/vision.py says why torchvision has a folder of its own.
# $(call environment,what pip installs besides core,whether it gets timm)
define environment
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(1) -e .
	$(if $(2),$(@D)/bin/pip install --quiet --no-deps timm)
	$(if $(2),$(@D)/bin/pip install --quiet --no-deps --upgrade --target $(@D)/vision '$(TORCHVISION)')
	touch $@
endef
PROJECTS := pyproject.toml $(wildcard requirements-*.txt) $(wildcard plugins_*/pyproject.toml)

.venv/.ready: $(PROJECTS)
	$(call environment,'$(TORCH)' -e plugins_cuda -r requirements-dev.txt,timm)

# torch_xla needs the torch of its own version. The oldest pluggy that we support is tested here too.
.venv-xla/.ready: $(PROJECTS)
	$(call environment,torch==2.9.0 'pluggy==1.6.*' -e plugins_xla -r requirements-test.txt)

.venv-bench/.ready: $(PROJECTS) benchmarks/requirements.txt
	$(call environment,'$(TORCH)' -r benchmarks/requirements.txt,timm)

.venv-cuda/.ready: $(PROJECTS)
	@nvidia-smi -L || { echo "make test-cuda needs an NVIDIA GPU, and nvidia-smi finds none." >&2; exit 1; }
	$(call environment,-e 'plugins_cuda[fp8]' -r requirements-test.txt)
