# conda env create --file envs/environment.yaml
# pip runs in this folder, and takes the same versions as `make install`.
name: brainsweep
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.14
  - pip
  - pip:
      - --constraint constraints.txt
      - --editable ..
