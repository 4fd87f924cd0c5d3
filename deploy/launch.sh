#!/bin/sh
# Installs Repertory on a list of ssh hosts, starts Ray there, and starts a run:
#
#   deploy/launch.sh CLUSTER.toml PRESET [train flags]
#
# With --mirror URL, the same line continues the run after its head is lost, with the next host as the head.
if command -v repertory > /dev/null; then
  exec repertory cluster up "$@"
fi
exec "$(dirname "$0")/../run" repertory cluster up "$@"
