#!/usr/bin/env bash
# The README's install, as a user does it: a new venv, its own pip, and the pinned versions. Then a small study through it.
set -euo pipefail
repository=$(git rev-parse --show-toplevel)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

"${PYTHON:-python3}" -m venv env
git clone --quiet "$repository" clone
(cd clone && ../env/bin/pip install --quiet --no-compile --constraint envs/constraints.txt .)
rm -rf clone
env/bin/pip list | grep -E '^(torch|snakemake|transformers) '
cat >study.yaml <<STUDY
cohorts: {heads: {synthetic: 8}}
tasks: {age: {cohort: heads, target: age, kind: regression}}
methods: [tokens]
folds: 2
encoder: {model: facebook/dinov2-small, image_size: 56}
preprocessing: {size: 48, spacing: 4}
STUDY
env/bin/brainsweep run study.yaml --quiet all
env/bin/brainsweep predict results/models/age/tokens/P7/linear results/synthetic/heads/heads-001.nii.gz
