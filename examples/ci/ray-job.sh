#!/bin/sh
# Runs a suite as a job on a Ray cluster, from a machine that reaches only the cluster's job server.
#
#   RAY_API_SERVER_ADDRESS=http://HEAD:8265 ./ray-job.sh /mnt/shared/run-42 suite=example
#
# If the cluster asks for a token, also set RAY_AUTH_MODE=token and RAY_AUTH_TOKEN.
# Start it in your project's folder. The head node needs matrixrun, and the nodes with GPUs need vLLM.
# The first argument is the run's folder on the head node. Ray deletes a job's working folder, so name a
# new folder on storage that the CI can read. The exit code is 0 only if matrixrun's was.
set -eu
folder=$1
shift
exec ray job submit --working-dir . -- \
  matrixrun "$@" cluster.address=auto reports.dir="$folder" history="$(dirname "$folder")/history.json"
