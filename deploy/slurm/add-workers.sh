#!/usr/bin/env bash
# Adds a worker on each node of an allocation to a job whose server runs elsewhere:
#   sbatch --nodes 4 --gpus-per-node 8 --cpus-per-task 32 --mem 0 --time 4:00:00 \
#       add-workers.sh runs/a.access/join.json [WORKER OPTIONS]
#
#SBATCH --job-name=nibble-workers
#SBATCH --ntasks-per-node=1
# The job outlives any worker, so a lost node need not end the others, and a preempted allocation
# can simply start again.
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --open-mode=append
# On SIGTERM a worker hands in what it has, which takes up to 20 s.
#SBATCH --signal=TERM@30
set -euo pipefail

if [[ ! -r ${1:-} ]]; then
    echo "error: the first argument must be the server's join.json, where every node can read it" >&2
    exit 2
fi

# Some releases of Slurm do not pass sbatch's --cpus-per-task on to srun.
exec srun --label --no-kill --kill-on-bad-exit=0 --wait=0 \
    ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} nibble worker --join "$@"
