#!/bin/bash
# Runs a suite on a Ray cluster that lives only as long as a SLURM allocation.
#
#   . .venv/bin/activate && sbatch slurm.sbatch suite=example
#
# Submit it in your project's folder. That folder and the environment must have the same paths on every node.
# Options of sbatch replace those below. The reports are in reports/slurm-JOB, and the exit code is matrixrun's.
#SBATCH --job-name=matrixrun
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --mem=512G
#SBATCH --time=1:00:00
# At the time limit SLURM ends Ray and the runner together. This warns the script alone, two minutes before.
#SBATCH --signal=B:TERM@120
set -euo pipefail

# The token keeps the cluster's other users out, and a folder and ports of its own keep other jobs apart.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_TMPDIR=/tmp/ray-$SLURM_JOB_ID
# Otherwise Ray would hold the allocation for 30 s after the run has ended.
export RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S=0
# The script runs on the first node. Ray wants the address under which the other nodes reach it.
head=$(getent ahostsv4 "$SLURMD_NODENAME" | awk 'NR == 1 {print $1}')
port=$((6400 + SLURM_JOB_ID % 1000 * 2))
export head port

start_ray() {
  local role=(--address="$head:$port")
  if [[ $SLURM_NODEID == 0 ]]; then
    role=(--head --port="$port" --ray-client-server-port=$((port + 1)) --include-dashboard=false --no-monitor)
  else
    until (: <"/dev/tcp/$head/$port") 2>/dev/null; do sleep 1; done
  fi
  # Ray refuses to start beside AMD GPUs unless HIP's variable is set too. It counts within ROCR's.
  if [[ -e /dev/kfd && -n ${ROCR_VISIBLE_DEVICES:-} ]]; then
    HIP_VISIBLE_DEVICES=$(seq -s, 0 $((SLURM_GPUS_ON_NODE - 1)))
    export HIP_VISIBLE_DEVICES CUDA_VISIBLE_DEVICES=$HIP_VISIBLE_DEVICES
  fi
  # Ray would count the whole machine, so it is told what the job was given. A tenth of the memory is for Ray.
  exec python -m matrixrun.cluster.ray_command start --block "${role[@]}" \
    --node-ip-address="$(getent ahostsv4 "$SLURMD_NODENAME" | awk 'NR == 1 {print $1}')" \
    --num-cpus="$SLURM_CPUS_ON_NODE" --num-gpus="${SLURM_GPUS_ON_NODE:-0}" \
    --memory=$((SLURM_MEM_PER_NODE * 2 ** 20 * 9 / 10)) --object-store-memory=$((2 ** 30)) \
    --min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0
}
export -f start_ray

# SLURM ends this step when the script ends, so nothing has to stop Ray. The run outlives a lost worker node.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --no-kill --kill-on-bad-exit=0 --wait=0 \
  --output="slurm-$SLURM_JOB_ID-ray-%n.out" bash -c start_ray &

# A run plans for the nodes that it finds, so it starts once all have joined.
joined="
import sys, time, ray
ray.init(address=sys.argv[1], logging_level='error')
while sum(node['Alive'] for node in ray.nodes()) < int(sys.argv[2]):
    time.sleep(1)
"
if ! timeout 300 env -u ROCR_VISIBLE_DEVICES python -c "$joined" "$head:$port" "$SLURM_JOB_NUM_NODES"; then
  echo "Ray did not start on every node: see slurm-$SLURM_JOB_ID-ray-*.out" >&2
  exit 3
fi

# With exec, SLURM's warning reaches the runner, which ends its cells and writes its reports.
exec matrixrun "$@" cluster.address="$head:$port" reports.dir="reports/slurm-$SLURM_JOB_ID"
