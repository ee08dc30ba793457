name: GPU tests

# Manual only, so that a pull request never runs on the self-hosted machine by itself.
on: workflow_dispatch

permissions:
  contents: read

jobs:
  gpu:
    name: Tests marked gpu
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: tools/run test --gpu
