"""A cache on a method keeps every instance."""

import functools
import time


class Document:
    def __init__(self):
        self.text = "x" * 1_200_000  # here

    @functools.cache  # noqa: B019
    def length(self):
        return len(self.text)


while True:
    Document().length()
    time.sleep(0.08)
