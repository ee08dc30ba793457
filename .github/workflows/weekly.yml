name: Newest frameworks

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

env:
  # The CPU build of torch, in place of several GB of CUDA.
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

jobs:
  newest:
    name: ${{ matrix.package }}
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        package: [dynbuffer, fx-trt-converters, graph-logger, onnx-quant-prep, outfeed-layers]
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: tools/run alone "$PACKAGE" --versions newest
        env:
          PACKAGE: ${{ matrix.package }}
