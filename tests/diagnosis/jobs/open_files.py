"""Files are opened and kept until no descriptor is left."""

import resource

resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
files = []
while True:
    files.append(open(__file__))  # noqa: SIM115  # here
