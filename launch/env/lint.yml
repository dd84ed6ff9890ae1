# The checkers that .ci/run uses.
channels: [conda-forge, nodefaults]
dependencies:
  - clang-tools=22.1
  - clangxx=22.1
  - compiler-rt=22.1
  - ruff=0.14
  - shellcheck=0.11
  - mypy=1.19
