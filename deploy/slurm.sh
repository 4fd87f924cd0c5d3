#!/bin/bash
# One run on the nodes of a Slurm job, which must share this folder and have `repertory` on their PATH:
#
#   sbatch --nodes 4 --time 2:00:00 deploy/slurm.sh rainbow-minatar --actors 48 --out runs/a
#
# A minute before the time limit the run saves and stops. COMMAND=resume, with the run for an argument, continues it.
#SBATCH --job-name=repertory
#SBATCH --exclusive
#SBATCH --signal=B:TERM@60
set -euo pipefail

private=$(mktemp -d "$PWD/.repertory-XXXXXX")
nodes=()
# A signal to srun would kill the nodes outright. This one reaches the job's steps, and not this script.
trap 'scancel --signal=TERM "$SLURM_JOB_ID"; wait; rm -rf "$private"' EXIT
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN_PATH=$private/token
od -An -N32 -tx1 /dev/urandom | tr -d ' \n' > "$RAY_AUTH_TOKEN_PATH"

address_of() { getent ahostsv4 "$1" | awk 'NR == 1 { print $1 }'; }
start_node() {
  srun --nodes=1 --ntasks=1 --cpu-bind=none --overlap --nodelist="$1" repertory cluster node "$head" "${@:2}" &
  nodes+=($!)
}

# This script runs on the first host, which so holds the learner.
mapfile -t hosts < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
head=$(address_of "${hosts[0]}"):${PORT:-16000}
if [ "${#hosts[@]}" -gt 1 ]; then head_flags=(--no-actors); else head_flags=(); fi
start_node "${hosts[0]}" "${head_flags[@]}" > "$private/head.log"
until grep -q "Ray is up" "$private/head.log"; do
  kill -0 "${nodes[0]}"
  sleep 1
done
for host in "${hosts[@]:1}"; do
  start_node "$host" --join-as "$(address_of "$host")"
done

repertory "${COMMAND:-train}" "$@" --address "$head" &
run=$!
trap 'kill "$run"; wait "$run"; exit' TERM
wait "$run"
