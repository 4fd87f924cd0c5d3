#!/bin/bash
# One run on the nodes of a Slurm job, each of which needs `repertory` on its PATH, and your modules:
#
#   sbatch --nodes 4 --time 2:00:00 deploy/slurm.sh rainbow-minatar --actors 48 --out runs/a --resume
#
# A minute before the time limit the run saves and stops. With --resume, a job that is requeued or submitted again
# continues it. COMMAND=resume runs `repertory resume` in place of `repertory train`. TRUSTED_NETWORK=1 lets learners
# span nodes, although their traffic is neither authenticated nor encrypted.
#
# The nodes need share no folder. With a mirror, a job continues the run whichever node is its head:
#
#   sbatch --nodes 4 --requeue deploy/slurm.sh rainbow-minatar --out /tmp/a --resume --mirror s3://bucket/a
#SBATCH --job-name=repertory
#SBATCH --open-mode=append
#SBATCH --exclusive
#SBATCH --signal=B:TERM@60
set -euo pipefail

private=$(mktemp -d)
nodes=()
# A signal to srun would kill the Ray nodes outright. scancel's signal reaches the job's steps, and not this script.
trap 'scancel --signal=TERM "$SLURM_JOB_ID"; wait; rm -rf "$private"' EXIT
# srun hands the token to each node in its environment, which only you can read.
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN
unset RAY_AUTH_TOKEN_PATH

# address_of NODE [srun ...]: prints NODE's IPv4 address, looked up here, or on the host that the srun command names.
# Loopback addresses are left out: Debian gives one to a host's own name, and other hosts cannot use it.
address_of() {
  local name
  name=$(scontrol show node "$1" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
  { "${@:2}" getent ahostsv4 "${name:-$1}" || true; } | awk '$1 !~ /^127\./ && !found++ { print $1 }'
}
no_address() {
  echo "error: $1 has no IPv4 address that other nodes can reach. Give it one in DNS, or as NodeAddr in slurm.conf" >&2
  exit 2
}
on_node=(srun --nodes=1 --ntasks=1 --cpu-bind=none --overlap)
start_node() {
  "${on_node[@]}" --nodelist="$1" repertory cluster node "$head" "${@:2}" &
  nodes+=($!)
}

# Slurm runs this script on the first host, so that host is the head and has the learner.
mapfile -t hosts < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
head_ip=$(address_of "${hosts[0]}")
head_flags=()
if [ "${#hosts[@]}" -gt 1 ]; then
  head_ip=${head_ip:-$(address_of "${hosts[0]}" "${on_node[@]}" --nodelist="${hosts[1]}")}
  [ -n "$head_ip" ] || no_address "${hosts[0]}"
  head_flags=(--no-actors)
  [ "${TRUSTED_NETWORK:-}" != 1 ] || head_flags+=(--trusted-network)
fi
head=${head_ip:-127.0.0.1}:${PORT:-16000}
start_node "${hosts[0]}" "${head_flags[@]}" > "$private/head.log"
until grep -q "Ray is up" "$private/head.log"; do
  kill -0 "${nodes[0]}"
  sleep 1
done
for host in "${hosts[@]:1}"; do
  address=$(address_of "$host")
  [ -n "$address" ] || no_address "$host"
  start_node "$host" --join-as "$address"
done

repertory "${COMMAND:-train}" "$@" --address "$head" &
run=$!
trap 'kill "$run"; wait "$run"; exit' TERM
wait "$run"
