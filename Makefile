# make demo    compare greedy NMS with ASAP-NMS on generated scenes
# make test    run the tests in two processes (ARGS='-n 0 -k name' goes to pytest)
# make lint    run ruff and mypy
# make setup   only install, which the others do first, once
#
# make test-old-stack, make test-onedl    run the tests on another stack, kept in .stacks
# make test-hosts                         test on Detectron2 and torchvision, as `make test` does
# make test-clang, make test-aarch64      test the CPU kernels as another compiler builds them
#
# TORCH_INDEX chooses torch's build at the first run: see docs/install.md.

PYTHON ?= $(shell command -v python3.11 || echo python3)
TORCH_INDEX ?=
TORCH := $(shell grep -o 'torch==[0-9.]*' setup.cfg)
RUN := .venv/bin/python -m
CONDA_CREATE = rm -rf $(@D) && \
	micromamba create --yes --prefix '$(CURDIR)/$(@D)' --override-channels --channel conda-forge

# pip writes INSTALLER last. Without it a package was cut off, yet pip would count it as there.
INSTALL = for info in $(@D)/lib/*/site-packages/*.dist-info; do \
	test -e "$$info/INSTALLER" || rm -rf "$$info"; done; $(@D)/bin/python -m pip install
INSTALL_TORCH = $(INSTALL) $(TORCH) $(if $(TORCH_INDEX),--index-url '$(TORCH_INDEX)')

ifneq ($(and $(TORCH_INDEX),$(wildcard .venv/.torch)),)
ifneq ($(TORCH_INDEX),$(shell cat .venv/.torch))
$(error .venv has its torch from another index. Delete .venv to change it)
endif
endif

.PHONY: demo test lint setup test-hosts test-old-stack test-onedl test-clang test-aarch64

demo: setup
	$(RUN) mmdet_asap demo $(ARGS)

# Idle OpenMP threads would spin on the other worker's core.
test: setup
	OMP_WAIT_POLICY=passive $(RUN) pytest -n 2 --dist loadfile $(ARGS)
ifeq ($(ARGS),)
	@if command -v micromamba > /dev/null; then \
		$(MAKE) --no-print-directory test-hosts; \
	else echo 'Not tested: Detectron2 and torchvision. `make test-hosts` needs micromamba.'; fi
endif

lint: .venv/.packages
	$(RUN) ruff check
	$(RUN) ruff format --check
	$(RUN) mypy

setup: .venv/.ready

# Each step leaves a stamp when it ends, so an interrupted set-up goes on from there.
.venv/.created:
	@echo '[1/4] Creating .venv'
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 10) or sys.exit("Python 3.10 or later is needed. Name one: make PYTHON=python3.11")'
	@$(PYTHON) -m venv .venv
	@touch $@

.venv/.torch: | .venv/.created
	@echo '[2/4] Installing $(TORCH)'
	@$(INSTALL_TORCH)
	@echo '$(TORCH_INDEX)' > $@

.venv/.packages: setup.cfg setup.py | .venv/.torch
	@echo '[3/4] Installing MMDetection and this project'
	@$(INSTALL) --editable '.[stack,export,dev]'
	@touch $@

.venv/.ready: .venv/.packages
	@echo '[4/4] Building mmcv and the ops'
	@$(RUN) mmdet_asap setup
	@touch $@

test-clang: setup
	CXX=clang++ MMDET_ASAP_CACHE='$(CURDIR)/.stacks/clang' \
		$(RUN) pytest tests/ops tests/kernels/test_sanitizers.py $(ARGS)

test-aarch64: setup
	$(RUN) pytest tests/kernels/aarch64.py $(ARGS)

test-hosts: .stacks/hosts/.packages
	$(<D)/bin/python -m mmdet_asap setup --ops-only
	OMP_WAIT_POLICY=passive $(<D)/bin/python -m pytest tests/other_hosts $(ARGS)

test-old-stack: .stacks/old/.ready
	$(<D)/bin/python -m pytest $(ARGS)

test-onedl: .stacks/onedl/.ready
	$(<D)/bin/python -m pytest $(ARGS)

.stacks/hosts/.packages:
	$(CONDA_CREATE) --quiet 'detectron2=0.6=cpu*' 'pytorch=2.10' torchvision pytest rich scipy
	@touch $@

.stacks/old/.packages:
	$(CONDA_CREATE) \
		python=3.10 pip 'pytorch=2.1=cpu*' 'mmcv=2.1.0=cpu*' 'numpy<2' 'setuptools<82'
	$(@D)/bin/python -m pip install mmdet==3.3.0 opencv-python-headless 'numpy<2' pytest --editable .
	@touch $@

.stacks/onedl/.packages:
	$(PYTHON) -m venv $(@D)
	@$(INSTALL_TORCH)
	@$(INSTALL) onedl-mmdetection==3.5.1 onedl-mmengine==0.10.12 pytest --editable .
	@touch $@

.stacks/%/.ready: .stacks/%/.packages
	$(@D)/bin/python -m mmdet_asap setup
	@touch $@
