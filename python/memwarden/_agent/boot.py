# This file is loaded as `_memwarden_boot` where memwarden is installed. Elsewhere it is loaded as `sitecustomize`,
# through PYTHONPATH. Any Python may load it, so its syntax must suit 2.7.
import os
import sys


def _restore_pythonpath(here):  # type: (str) -> None
    entries = os.environ.get("PYTHONPATH", "").split(":")
    theirs = [entry for entry in entries if entry != here]
    if entries == [here]:
        del os.environ["PYTHONPATH"]
    elif theirs != entries:
        os.environ["PYTHONPATH"] = ":".join(theirs)


def _start():  # type: () -> None
    here = os.path.dirname(os.path.abspath(__file__))
    is_installed = __name__ != "sitecustomize"
    try:
        _restore_pythonpath(here)
        if sys.hexversion >= 0x030A0000 and "_memwarden_agent" not in sys.modules:
            __import__("_memwarden_agent.startup.start", fromlist=["start"]).start(is_installed)
    except Exception:
        pass
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    sys.path_importer_cache.pop(here, None)
    if not is_installed:
        # Python loads only the first `sitecustomize`, so load the one that this file hides. If there is none, `site`
        # ignores the ImportError as usual. `_ours` keeps this module alive, since Python 2 clears a module that nothing
        # refers to.
        _ours = sys.modules.pop("sitecustomize")
        __import__("sitecustomize")


_start()
