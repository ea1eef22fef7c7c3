"""A thread fills an unbounded queue faster than the main thread, which only waits, can see."""

import queue
import threading
import time


class Prefetcher(threading.Thread):
    def __init__(self):
        super().__init__()
        self.ready = queue.Queue()

    def run(self):
        while True:
            self.ready.put(b"x" * 1_200_000)  # here
            time.sleep(0.08)


prefetcher = Prefetcher()
prefetcher.start()
prefetcher.join()
