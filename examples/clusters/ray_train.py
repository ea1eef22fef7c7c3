"""The job of train.py on Ray Train: ray_train.py [STEPS] [MIB_LEAKED_A_STEP] [WORKERS]."""

import os
import sys

import ray
import train
from memwarden.ray import rescued
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

steps, mib, workers = [*map(int, sys.argv[1:]), *[400, 2, 2][len(sys.argv) - 1 :]]
# So that workers need no copy of train.py.
ray.cloudpickle.register_pickle_by_value(train)


def train_in_worker():
    train.train(steps, mib)


TorchTrainer(
    rescued(train_in_worker),
    scaling_config=ScalingConfig(num_workers=workers),
    # Ray counts each rescue as a failure, and allows none by default.
    run_config=RunConfig(name="leaky", storage_path=os.path.abspath("runs"), failure_config=FailureConfig(20)),
).fit()
