#!/bin/bash
# One rank for each GPU. UNTESTED: this script has never run on a cluster with GPUs.
#
# hpctensor has no CUDA back end, so its tensors stay in host memory. This script only binds one
# GPU to each rank, for your own program's use: through CuPy or PyTorch on `t.local`, say.
# Each rank sees its GPU as device 0.
#
#   sbatch gpu.sbatch solver.py                  the arguments go to python
#   sbatch gpu.sbatch                            runs the doctor, which shows each rank's GPU
#
# Set --ntasks-per-node to the GPUs of a node. Add your site's --account and --partition.
#SBATCH --job-name=hpctensor
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-task=1
#SBATCH --cpus-per-task=4
#SBATCH --time=00:30:00
#SBATCH --output=%x-%j.out
set -euo pipefail

# A job inherits the environment that you submit it from. Or set one up here:
#   module load openmpi cuda
#   source ~/venvs/hpctensor/bin/activate

# How srun introduces the ranks to each other: pmi2 for MPICH, pmix for Open MPI.
mpi=${SLURM_MPI_TYPE:-pmi2}

export OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK

[ $# -gt 0 ] || set -- -m hpctensor doctor

# --gpus-per-task also binds: Slurm sets CUDA_VISIBLE_DEVICES for each rank.
srun --mpi="$mpi" --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" --cpu-bind=cores \
  --gpus-per-task=1 python "$@"
