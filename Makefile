PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint format docs test-install test-deploy test-transformers test-vllm test-sglang test-mooncake
.PHONY: test-fleet soak test-soak fuzz test-gpu test-vllm-gpu test-sglang-gpu memcheck gpu-wheels environments

demo: .venv/.demo
	$(BIN)/kvlift demo

# One thread for each worker: torch's threads spin while they wait, and starve the other worker.
PYTEST_BY_FILE := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile
test: .venv/.dev
	$(PYTEST_BY_FILE) --ignore tests/integration/transformers

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

docs: .venv/.dev
	$(BIN)/python -m tests.support.commands_page

# The newest Transformers, and then these. 5.17 needs an older hub client, which lacks the newer one's pytest plug-in.
TRANSFORMERS_RELEASES ?= 5.17.0 5.19.0
HUB_5.17.0 := "huggingface_hub<2"
test-transformers: $(TRANSFORMERS_RELEASES:%=.venv/transformers/%)
	for release in '' $^; do \
		PYTHONPATH=$$release $(PYTEST_BY_FILE) -p no:huggingface_hub tests/integration/transformers || exit; \
	done

# The whole suite on the newest vLLM, then its core on each of VLLM_RELEASES, and on the oldest, which is installed.
NEWEST_VLLM := 0.36.0
VLLM_RELEASES ?=
# All but the oldest need Triton's interpreter.
ON_VLLM = TRITON_INTERPRET=1 PYTHONPATH=$(CURDIR)/.venv-vllm/releases/
VLLM_PYTEST = -m pytest -q -c tests/real_vllm/pytest.ini tests/real_vllm $(PYTEST_ARGS)
unexport PYTHONDONTWRITEBYTECODE
test-vllm: export VLLM_TARGET_DEVICE := cpu
test-vllm: export CUDA_VISIBLE_DEVICES :=
test-vllm: .venv-vllm/.$(NEWEST_VLLM) $(VLLM_RELEASES:%=.venv-vllm/.%)
	.venv-vllm/bin/pip install -q .
	$(ON_VLLM)$(NEWEST_VLLM) .venv-vllm/bin/python $(VLLM_PYTEST) -n 2
	for release in $(VLLM_RELEASES); do \
		$(ON_VLLM)$$release .venv-vllm/bin/python $(VLLM_PYTEST) -n 2 -m each_release || exit; \
	done
	PYTHONHASHSEED=1 .venv-vllm/bin/python $(VLLM_PYTEST) -n 2 -m each_release
	$(ON_VLLM)$(NEWEST_VLLM) $(ISOLATED) .venv-vllm/bin/python $(VLLM_PYTEST) -n 2 -m hosts
	$(ISOLATED) .venv-vllm/bin/python $(VLLM_PYTEST) -m hosts -k one_kv_head

# The whole suite on the newest SGLang, then its core on the oldest.
OLDEST_SGLANG := 0.5.23
SGLANG_PYTEST = -m pytest -q -n 2 -c tests/real_sglang/pytest.ini tests/real_sglang $(PYTEST_ARGS)
test-sglang: export CUDA_VISIBLE_DEVICES :=
test-sglang: .venv-sglang/.oldest
	.venv-sglang/bin/pip install -q --no-warn-conflicts .
	.venv-sglang/bin/python $(SGLANG_PYTEST)
	PYTHONPATH=$(CURDIR)/.venv-sglang/releases/$(OLDEST_SGLANG) .venv-sglang/bin/python $(SGLANG_PYTEST) -m each_release

ISOLATED := tests/real_mooncake/isolated
test-mooncake: export VLLM_TARGET_DEVICE := cpu
test-mooncake: export CUDA_VISIBLE_DEVICES :=
test-mooncake: .venv/.mooncake .venv-vllm/.$(NEWEST_VLLM)
	$(ISOLATED) $(BIN)/pytest -q -n 3 tests/real_mooncake $(PYTEST_ARGS)
	.venv-vllm/bin/pip install -q ".[mooncake]"
	$(ON_VLLM)$(NEWEST_VLLM) $(ISOLATED) .venv-vllm/bin/python $(VLLM_PYTEST) -m mooncake

SEAWEEDFS := $(CURDIR)/.venv/seaweedfs
$(SEAWEEDFS)/bin/weed: | .venv/.torch
	micromamba create -qy -p $(SEAWEEDFS) -c conda-forge seaweedfs

test-fleet soak test-soak: export PATH := $(PATH):$(SEAWEEDFS)/bin
test-fleet: export VLLM_TARGET_DEVICE := cpu
test-fleet: export CUDA_VISIBLE_DEVICES :=
test-fleet: .venv/.dev $(SEAWEEDFS)/bin/weed .venv/dynamo .venv/nixl .venv-vllm/.$(NEWEST_VLLM) .venv-sglang/.sglang
	OMP_NUM_THREADS=1 $(ISOLATED) $(BIN)/pytest -q tests/real_fleet $(PYTEST_ARGS)
	.venv-vllm/bin/pip install -q ".[s3]"
	$(ON_VLLM)$(NEWEST_VLLM):$(CURDIR)/.venv/nixl $(ISOLATED) .venv-vllm/bin/python $(VLLM_PYTEST) -n 2 -m fleet
	.venv-sglang/bin/pip install -q --no-warn-conflicts .
	$(ISOLATED) .venv-sglang/bin/python $(SGLANG_PYTEST) -n 0 -m fleet

# Each in a folder of its own, so that it changes no engine's pins.
.venv/dynamo: | .venv/.torch
	$(BIN)/pip install -q --target $@ ai-dynamo-runtime==1.6.1

.venv/nixl: | .venv/.torch
	$(BIN)/pip install -q --no-compile --no-deps --target $@ nixl==1.5.2 nixl-cu13==1.5.2

# The git URL installs the last commit, not the working tree.
test-install: .venv/.dev
	PATH=$(CURDIR)/$(BIN):$$PATH $(BIN)/pytest -q -n 2 --dist loadgroup tests/real_install $(PYTEST_ARGS)

DEPLOY_TOOLS := $(CURDIR)/.venv/deploy-tools
test-deploy: .venv/.dev $(DEPLOY_TOOLS)/bin/prometheus
	PATH=$$PATH:$(DEPLOY_TOOLS)/bin $(ISOLATED) $(BIN)/pytest -q tests/real_deploy $(PYTEST_ARGS)

$(DEPLOY_TOOLS)/bin/prometheus: | .venv/.torch
	micromamba create -qy -p $(DEPLOY_TOOLS) -c conda-forge prometheus kubernetes-server=1.34 kubernetes-client=1.34 etcd bubblewrap

SOAK_SECONDS ?= 1800
soak: .venv/.mooncake $(SEAWEEDFS)/bin/weed
	OMP_NUM_THREADS=1 $(ISOLATED) $(BIN)/python -m tests.soak $(SOAK_SECONDS)

test-soak: .venv/.mooncake $(SEAWEEDFS)/bin/weed
	OMP_NUM_THREADS=1 $(ISOLATED) $(BIN)/pytest -q --noconftest tests/soak/test_checks.py

# For each target.
FUZZ_SECONDS ?= 300
FUZZ_TARGETS ?= frames headers index
fuzz: .venv/.dev
	$(BIN)/pip install -q atheris
	for target in $(FUZZ_TARGETS); do $(BIN)/python -m tests.fuzz $$target -max_total_time=$(FUZZ_SECONDS) || exit; done

# Uses $(PYTHON)'s own vLLM, beside which kvlift must be installed. It needs a whole GPU of 80 GB, and 110 GB of RAM.
test-vllm-gpu:
	PYTHONPATH=$(CURDIR)/src:$(PYTHONPATH) $(PYTHON) $(VLLM_PYTEST)
	PYTHONPATH=$(CURDIR)/src:$(PYTHONPATH) $(ISOLATED) $(PYTHON) $(VLLM_PYTEST) -m hosts

# Uses $(PYTHON)'s own SGLang. It needs 40 GB of GPU memory, 100 GB of RAM, and 17 GB in TMPDIR.
test-sglang-gpu:
	PYTHONPATH=$(CURDIR)/src:$(PYTHONPATH) $(PYTHON) -m pytest -q -s --noconftest tests/real_sglang_gpu $(PYTEST_ARGS)

# Downloads nothing: it uses $(PYTHON)'s own CUDA build of torch, plus any wheels in .wheels/.
test-gpu: export PYTHONPATH := src:build/gpu-site:$(PYTHONPATH)
test-gpu:
	$(if $(wildcard .wheels/*.whl),$(PYTHON) -m pip install -q --no-index --no-deps --upgrade --target build/gpu-site .wheels/*.whl)
	$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('this torch sees no GPU')"
	$(UNDER) $(PYTHON) -m pytest -q -m gpu $(PYTEST_ARGS)

# Without torch's pool, each tensor is an allocation of its own, whose bounds the checker knows. A graph needs the pool.
MEMCHECK := compute-sanitizer --tool memcheck --error-exitcode 1
memcheck:
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 $(MAKE) test-gpu UNDER="$(MEMCHECK)" \
		PYTEST_ARGS="tests/unit/test_movers.py tests/integration/test_layouts.py tests/integration/sparse/test_against_gather.py -k 'not graph' $(PYTEST_ARGS)"
	$(MAKE) test-gpu UNDER="$(MEMCHECK)" PYTEST_ARGS="tests/integration/sparse/test_against_gather.py -k graph $(PYTEST_ARGS)"

# For a GPU machine with no network: run this elsewhere, and copy .wheels/ along.
GPU_PYTHON_VERSION ?= 3.12
GPU_WHEELS ?= msgspec
gpu-wheels:
	$(PYTHON) -m pip download -q --no-deps --only-binary :all: --python-version $(GPU_PYTHON_VERSION) \
		--platform manylinux2014_x86_64 --platform manylinux_2_28_x86_64 --dest .wheels $(GPU_WHEELS)

# pip uses one core, so CI builds these side by side. No two of them write to one environment.
environments: .venv/.mooncake .venv-vllm/.$(NEWEST_VLLM) .venv-sglang/.oldest

.venv/.torch:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q torch==2.13.0
	touch $@

.venv-vllm/.oldest: tests/real_vllm/install.py
	$(PYTHON) -m venv .venv-vllm
	.venv-vllm/bin/pip install -q --no-compile torch==2.13.0 pytest pytest-timeout pytest-xdist
	.venv-vllm/bin/python $<
	touch $@

.venv-vllm/.0.%: .venv-vllm/.oldest
	.venv-vllm/bin/python tests/real_vllm/install.py 0.$*
	touch $@

.venv-sglang/.sglang: tests/real_sglang/install.py
	$(PYTHON) -m venv .venv-sglang
	.venv-sglang/bin/pip install -q --no-compile torch==2.13.0 pytest pytest-timeout pytest-xdist
	.venv-sglang/bin/python $<
	touch $@

.venv-sglang/.oldest: .venv-sglang/.sglang
	.venv-sglang/bin/python tests/real_sglang/install.py $(OLDEST_SGLANG)
	touch $@

.venv/transformers/%: | .venv/.dev
	$(if $(HUB_$*),$(BIN)/pip install -q --target $@ $(HUB_$*))
	$(BIN)/pip install -q --no-deps --target $@ transformers==$*

.venv/.mooncake: .venv/.dev
	$(BIN)/pip install -q -e ".[mooncake]"
	$(BIN)/python -c "import mooncake.store" || { apt-get update -q && apt-get install -qy libibverbs1 libnuma1 libcurl4; }
	touch $@

.venv/.demo: pyproject.toml | .venv/.torch
	$(BIN)/pip install -q -e ".[transformers]"
	touch $@

.venv/.dev: pyproject.toml | .venv/.torch
	$(BIN)/pip install -q -e ".[dev]"
	touch $@ .venv/.demo
