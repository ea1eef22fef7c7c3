#!/bin/sh
# One node of a job. Run it on each node, in a folder that they share:
#   NODES=2 NODE=0 MASTER=first-node ./torchrun.sh
#   NODES=2 NODE=1 MASTER=first-node ./torchrun.sh
exec memwarden run --rescue --out run -- \
    python -m torch.distributed.run --nnodes "${NODES:-1}" --node-rank "${NODE:-0}" --nproc-per-node "${RANKS:-1}" \
    --master-addr "${MASTER:-127.0.0.1}" --master-port "${PORT:-29500}" \
    "$(dirname "$0")/train.py" "$@"
