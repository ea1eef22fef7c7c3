#!/bin/bash
# sbatch slurm.sbatch python train.py
#SBATCH --mem=1200M
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Three minutes before the time limit, ask for a save.
#SBATCH --signal=TERM@180

srun memwarden run --rescue --out "run-$SLURM_JOB_ID" -- "$@"
status=$?
if [ "$status" -eq 75 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
