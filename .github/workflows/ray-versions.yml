name: Ray versions

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    name: Ray ${{ matrix.ray }}
    runs-on: ubuntu-latest
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        # Each week, only the newest release, and with the slow tests.
        ray: ${{ fromJSON(github.event_name == 'schedule' && '["newest"]' || '["2.50.1", "2.55.1", "newest"]') }}
    env:
      RAY: ${{ matrix.ray == 'newest' && 'ray[tune]' || format('ray[tune]=={0}', matrix.ray) }}
      MARKS: ${{ github.event_name == 'schedule' && 'not gpu' || 'not slow' }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install
        run: pip install --upgrade "$RAY" -e '.[test,bench,examples]'
      - name: Test
        run: pytest -m "$MARKS"

  lowest:
    name: Lowest declared versions
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.10"
      - name: Install
        run: |
          pip install uv
          uv pip install --system --resolution lowest-direct -r pyproject.toml --extra test --extra bench
          uv pip install --system --no-deps -e .
      - name: Test
        # The examples' libraries want newer packages than these.
        run: pytest --ignore integration/test_examples.py
