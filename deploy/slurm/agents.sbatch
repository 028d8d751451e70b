#!/usr/bin/env bash
# Lends a Slurm allocation to a Ballast server: one agent on each node. Arguments go to the agents.
#
#   BALLAST_BACKEND=cuda ./dev exec sbatch --nodes=4 --gpus-per-node=8 --time=12:00:00 \
#     deploy/slurm/agents.sbatch --server HOST:7470 --token-file agent.token --ca-file ca.pem
#
# With --allow-commands, any submitter's code runs in the allocation, as you.
#
#SBATCH --job-name=ballast-agents
#SBATCH --ntasks-per-node=1
# Whole nodes, since an agent is named for its host.
#SBATCH --exclusive
#SBATCH --mem=0
# Jobs get five minutes to checkpoint before the time limit.
#SBATCH --signal=TERM@300
set -euo pipefail

# Ranks inherit this environment, and the submitter's own token is not for them.
unset BALLAST_TOKEN

# One lost node must not end the other agents, nor one that leaves first.
exec srun --no-kill --kill-on-bad-exit=0 --wait=0 --cpu-bind=none ballast-agent "$@"
