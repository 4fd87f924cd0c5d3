#!/bin/sh
# From a list of ssh hosts to a running job: deploy/launch.sh CLUSTER.toml PRESET [train flags]
if command -v repertory > /dev/null; then
  exec repertory cluster up "$@"
fi
exec "$(dirname "$0")/../run" repertory cluster up "$@"
