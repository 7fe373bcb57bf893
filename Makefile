PYTHON ?= python$(shell cat .python-version)
CORES ?= all
BIN := .venv/bin
INSTALLED := .venv/installed
# The reference tools need an environment of their own: antspyx has no build for a later Python, and MONAI fails on
# the latest torch. Its torch is the last with CUDA 12 wheels.
ANTS_TORCH := torch==2.14.*
ANTS_PYTHON ?= PYENV_VERSION=3.13 python3.13
WITH_ANTS := .venv-ants

.PHONY: demo test lint test-slurm test-ants test-install bench install

demo: $(INSTALLED)
	$(BIN)/brainsweep run config/config.yaml --cores $(CORES) >/dev/null
	@echo "The report: $(CURDIR)/results/report/index.html"

test: lint
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist loadfile

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/snakefmt --check Snakefile workflow
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

test-slurm: $(INSTALLED)
	command -v slurmctld slurmd sbatch munged >/dev/null || envs/apt-install slurmctld slurmd slurm-client munge
	$(BIN)/pytest -m slurm

test-ants: $(WITH_ANTS)/installed
	$(WITH_ANTS)/bin/pytest tests/preprocess/test_antspy.py tests/preprocess/test_torchscript.py tests/methods/test_monai.py \
		tests/test_benchmarks.py

test-install:
	PYTHON=$(PYTHON) tests/install.sh

bench: $(WITH_ANTS)/installed
	$(WITH_ANTS)/bin/python -m benchmarks $(SCANS)

install: $(INSTALLED)

$(INSTALLED): pyproject.toml envs/constraints.txt .python-version
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --constraint envs/constraints.txt --editable '.[dev]'
	touch $@

$(WITH_ANTS)/installed: pyproject.toml envs/constraints.txt
	$(ANTS_PYTHON) -m venv --clear $(WITH_ANTS)
	$(WITH_ANTS)/bin/pip install --quiet --constraint envs/constraints.txt --editable '.[monai]' pytest '$(ANTS_TORCH)'
	touch $@
