# CI pins torch, and runs only when the code changes. This runs the tests each week on the newest release of every
# dependency, so that a change in torch, Ray or another library shows here before a user meets it.
name: Newest dependencies
on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - name: Install the system packages that the tests need
        run: |
          sudo apt-get update -qq
          sudo apt-get install -y -qq --no-install-recommends \
            strace iproute2 openssh-client openssh-server gcc libzmq3-dev libmsgpack-dev libcjson-dev tcsh gnugo grhino
      - name: Install the newest release of every dependency
        run: |
          python -m venv "$RUNNER_TEMP/venv"
          pip=("$RUNNER_TEMP/venv/bin/python" -m pip)
          "${pip[@]}" install --no-deps --index-url https://download.pytorch.org/whl/cpu torch
          "${pip[@]}" install --editable ".[dev]"
          "${pip[@]}" list
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: s3
          create-args: seaweedfs
      - run: sudo ln -s "$MAMBA_ROOT_PREFIX/envs/s3/bin/weed" /usr/local/bin
      # As root, because the cluster tests build their hosts from Linux namespaces. With CI set, none of them skips.
      - name: Test
        run: sudo env CI=1 PATH="$RUNNER_TEMP/venv/bin:$PATH" pytest
