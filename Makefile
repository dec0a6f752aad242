# Each target sets up the virtual environment that it needs.
PYTHON ?= python3
TORCH ?= torch==2.13.0
TORCHVISION ?= torchvision==0.28.0
BIN := .venv/bin
WEED := build/seaweedfs/bin/weed
unexport PYTHONDONTWRITEBYTECODE
# Three workers keep two cores busy, since the tests of hangs and signals mostly wait. A file's cases share their ranks.
PYTEST := -m pytest -n 3 --dist loadfile

.PHONY: demo test test-all test-cpu test-xla test-cuda test-cluster test-stores test-slow test-versions fuzz lint docs
.PHONY: test-devices bench bench-meshes bench-models bench-plan clean

demo: .venv-demo/.ready
	.venv-demo/bin/core run --accelerator cpu --devices 2 examples/digits.py

test: test-cpu test-xla

# All that needs no GPU.
test-all: test test-cluster test-stores test-devices test-slow test-versions

test-slow: .venv/.ready .venv-xla/.ready $(WEED)
	tests/cluster/install.sh
	$(BIN)/python -m pytest -n 3 --dist worksteal --slow -m slow
	$(BIN)/python -m pytest --slow -m slow tests/cluster tests/stores
	.venv-xla/bin/python -m pytest -n 2 --dist worksteal --slow -m slow tests/xla

# The main tests, on the oldest versions that we claim and on the newest.
MAIN_TESTS := $(addprefix tests/,checkpoint distributed exact/test_draws.py launch/test_launch.py loaders model \
	plugins/test_contracts.py project/test_compat.py training)
test-versions: .venv-oldest/.ready .venv-newest/.ready
	.venv-oldest/bin/python $(PYTEST) $(MAIN_TESTS)
	.venv-newest/bin/python $(PYTEST) $(MAIN_TESTS) tests/mesh

# Draws training loops and compares them with plain PyTorch. It prints its seed: give that as SEED to repeat a run.
PROGRAMS ?= 5000
SEED ?= $(shell date +%s)
fuzz: .venv/.ready
	$(BIN)/python -m pytest -s tests/fuzz --programs $(PROGRAMS) --program-seed $(SEED)

test-cpu: .venv/.ready
	$(BIN)/python $(PYTEST)

test-xla: .venv-xla/.ready
	.venv-xla/bin/python -m pytest -n 2 --dist worksteal tests/xla

# Needs root. Slurm and MPI run inside namespaces that the tests make and remove.
test-cluster: .venv/.ready
	tests/cluster/install.sh
	$(BIN)/python -m pytest -n 2 --dist loadfile tests/cluster

# Starts an S3 server on loopback.
test-stores: .venv/.ready $(WEED)
	$(BIN)/python -m pytest tests/stores

# Trains on a back end that others wrote. The first run compiles its kernels, which later ones find in the environment.
test-devices: .venv-devices/.ready
	.venv-devices/bin/python -m pytest tests/devices

# $(call from_conda,the folder in build/,the package)
define from_conda
	@command -v micromamba || { echo "$(2) comes from conda-forge: install micromamba first." >&2; exit 1; }
	micromamba create --quiet --yes --prefix $(CURDIR)/build/$(1) --channel conda-forge $(2)
endef

$(WEED):
	$(call from_conda,seaweedfs,seaweedfs)

.PRECIOUS: build/python-%/bin/python
build/python-%/bin/python:
	$(call from_conda,python-$*,python=$*)

# Needs a GPU, and a CUDA build of torch.
test-cuda: .venv-cuda/.ready
	.venv-cuda/bin/python -m pytest --require-gpu tests/cuda/test_gpu.py

lint: .venv/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=plugins_tpu/src:plugins_xla/src $(BIN)/lint-imports --no-cache

docs: .venv/.ready
	$(BIN)/mkdocs build --strict

define time_meshes
	for mesh in tensor=2 context=2 expert=2 replicate=2,shard=2 shard=2,tensor=2; do \
		.venv-bench/bin/core run --accelerator cpu --mesh $$mesh benchmarks/meshes.py || exit 1; done
	for mesh in context=4 expert=4; do \
		.venv-bench/bin/core run --accelerator cpu --mesh $$mesh benchmarks/memory.py || exit 1; done
endef

# The part of `bench` that is about meshes.
bench-meshes: export BENCH_RESULTS := build/meshes.jsonl
bench-meshes: .venv-bench/.ready
	mkdir -p build && rm -f $(BENCH_RESULTS)
	$(time_meshes)
	.venv-bench/bin/python benchmarks/report.py $(BENCH_RESULTS)

# Prints the tables of docs/performance.md, and draws a plot into build/.
bench: export BENCH_RESULTS := build/bench.jsonl
bench: export PYTHONPATH := tests
bench: .venv-bench/.ready .venv-xla/.ready
	mkdir -p build && rm -f $(BENCH_RESULTS)
	.venv-bench/bin/python benchmarks/commands.py
	.venv-bench/bin/python benchmarks/steps.py
	.venv-bench/bin/core run --accelerator cpu --devices 2 benchmarks/steps.py
	$(time_meshes)
	.venv-bench/bin/python benchmarks/exact.py
	.venv-bench/bin/core run --accelerator cpu --devices 2 benchmarks/exact.py
	.venv-bench/bin/python benchmarks/scale.py
	.venv-bench/bin/python benchmarks/checkpoints.py
	.venv-bench/bin/python benchmarks/metadata.py
	PJRT_DEVICE=CPU TPU_SKIP_MDS_QUERY=1 .venv-xla/bin/python benchmarks/xla_step.py
	.venv-bench/bin/python benchmarks/report.py $(BENCH_RESULTS) build/performance.png

# Sets what `core plan` predicts against real runs, and times its search for a Llama of 70B weights.
bench-plan: export PYTHONPATH := tests
bench-plan: .venv-bench/.ready
	.venv-bench/bin/python benchmarks/plans.py

# distilgpt2 and resnet18, on a GPU if there is one. DEVICES is the number of ranks for ddp and fsdp.
DEVICES ?= 2
bench-models: export BENCH_RESULTS := build/models.jsonl
bench-models: export PYTHONPATH := tests
bench-models: .venv-bench/.ready
	mkdir -p build && rm -f $(BENCH_RESULTS)
	for mode in eager compiled; do for model in distilgpt2 resnet18; do for layout in single:1 ddp:$(DEVICES) fsdp:$(DEVICES); do \
		.venv-bench/bin/core run --strategy $${layout%:*} --devices $${layout#*:} benchmarks/models.py $$model $$mode || exit 1; \
	done; done; done
	.venv-bench/bin/python benchmarks/report.py $(BENCH_RESULTS)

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

.venv-demo/.ready: pyproject.toml
	$(call environment,'$(TORCH)' scikit-learn)

.venv/.ready: $(PROJECTS)
	$(call environment,'$(TORCH)' -e plugins_cuda -e plugins_tpu -r requirements-dev.txt,timm)

# torch_xla needs the torch of its own version. The oldest pluggy that we support is tested here too.
.venv-xla/.ready: $(PROJECTS)
	$(call environment,torch==2.9.0 'pluggy==1.6.*' -e plugins_xla -r requirements-test.txt)

.venv-bench/.ready: $(PROJECTS) benchmarks/requirements.txt
	$(call environment,'$(TORCH)' -e plugins_cuda -r benchmarks/requirements.txt,timm)

.venv-devices/.ready: $(PROJECTS)
	$(call environment,'$(TORCH)' torch-mojo-backend==0.3.1 -r requirements-test.txt)

.venv-cuda/.ready: $(PROJECTS)
	@nvidia-smi -L || { echo "make test-cuda needs an NVIDIA GPU, and nvidia-smi finds none." >&2; exit 1; }
	$(call environment,-e 'plugins_cuda[fp8]' -r requirements-test.txt)

# uv can ask for the lowest version of each dependency. The tests' own packages then take what fits beside those.
UV := $(BIN)/uv --quiet
# torch.compile imports setuptools, which torch 2.9 asks for only from Python 3.12 on.
FOR_MAIN_TESTS := -e . -e plugins_cuda -r requirements-test.txt datasets peft timm setuptools
.venv-oldest/.ready: $(PROJECTS) | .venv/.ready build/python-3.10/bin/python
	$(UV) venv --clear --python build/python-3.10/bin/python $(@D)
	$(UV) pip compile --python $(@D) --resolution lowest-direct --no-deps -o $(@D)/lowest.txt pyproject.toml
	$(UV) pip install --python $(@D) --constraints $(@D)/lowest.txt $(FOR_MAIN_TESTS)
	touch $@

.venv-newest/.ready: $(PROJECTS) | .venv/.ready build/python-3.15/bin/python
	$(UV) venv --clear --python build/python-3.15/bin/python $(@D)
	$(UV) pip install --python $(@D) $(FOR_MAIN_TESTS)
	touch $@
