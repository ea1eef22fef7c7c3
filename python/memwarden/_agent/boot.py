# Installed as `sitecustomize`. Any Python may load it, so its syntax must suit 2.7.
import os
import sys


def _start():  # type: () -> None
    here = os.path.dirname(os.path.abspath(__file__))
    try:
        if sys.hexversion >= 0x030A0000 and "_memwarden_agent" not in sys.modules:
            __import__("_memwarden_agent.start", fromlist=["start"]).start()
    except Exception:
        pass
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    sys.path_importer_cache.pop(here, None)
    # Python loads only the first `sitecustomize`, so load the one that this hides. Where there is none, `site`
    # ignores the ImportError, as it would have without us. Python 2 clears a module that nothing refers to.
    _ours = sys.modules.pop("sitecustomize")
    __import__("sitecustomize")


_start()
