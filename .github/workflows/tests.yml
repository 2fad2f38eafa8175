name: Tests

on:
  push:
  pull_request:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.event_name }} ${{ github.ref }}
  cancel-in-progress: true

jobs:
  nox:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0 # the install session clones this checkout
          persist-credentials: false
      - uses: astral-sh/setup-uv@v7
      - name: The default sessions
        if: github.event_name == 'push' || github.event_name == 'pull_request'
        run: uv run --locked nox
      - name: Every session
        if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
        run: uv run --locked nox -t full
