"""Each kept connection is tiny to Python, and holds its pages in C."""

import sqlite3
import time

connections = []
while True:
    connection = sqlite3.connect(":memory:")
    connection.execute("create table t as select randomblob(1200000)")  # here
    connections.append(connection)
    time.sleep(0.08)
