name: PyTorch's CUDA allocator

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    name: On stand-in cards
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install
        run: pip install --no-cache-dir -e '.[test,torch-cuda]'
      - name: Build the stand-in, so that no test is skipped for want of it
        run: python -c 'from integration.fakegpu import library; library.build(pytorch=True)'
      - name: Test
        run: pytest -m torch_cuda integration/torch_cuda
