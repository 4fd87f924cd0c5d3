name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      matrix:
        python: ["3.11", "3.13"]
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: s3
          create-args: seaweedfs
      - run: sudo ln -s "$MAMBA_ROOT_PREFIX/envs/s3/bin/weed" /usr/local/bin
      # As root, because the cluster tests build their hosts from Linux namespaces.
      - run: sudo env PYTHON="$(command -v python)" .ci/run
