"""A figure is made for every report and never closed, so pyplot's registry keeps it."""

import time

import matplotlib.pyplot as plt

plt.switch_backend("agg")
plt.rcParams["figure.max_open_warning"] = 0
while True:
    figure = plt.figure(figsize=(10, 8))
    figure.canvas.draw()  # here
    time.sleep(0.12)
