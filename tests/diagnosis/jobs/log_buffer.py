"""A handler in the logging module's registry buffers every record, with its arguments."""

import logging
import logging.handlers
import time

logging.getLogger("eval").addHandler(logging.handlers.BufferingHandler(10**9))
while True:
    logging.getLogger("eval").warning("sample %s", b"x" * 1_200_000)  # here
    time.sleep(0.08)
