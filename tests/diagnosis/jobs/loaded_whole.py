"""Start-up alone needs more than there is."""

import json


def load():
    return json.loads("[" + "[1.5]," * 9_000_000 + "0]")  # here


rows = load()
