"""All predictions so far are copied into a longer array at each batch."""

import time

import numpy as np

predictions = np.ones(1)
while True:
    predictions = np.concatenate([predictions, np.ones(75_000)])  # here
    time.sleep(0.08)
