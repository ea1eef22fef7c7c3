"""Keeping a rehearsal's made-up results from reaching hubs and trackers, in ways that let the script go on.

The containment refuses all connections but those of HTTP clients, and these hooks limit those clients to reads.
"""

from __future__ import annotations

from typing import Any

from ..core.hooks import REHEARSAL, Hook
from ..core.patching import around
from . import findings, servers

# The Hub's client has one method for each request. The names of those that change something have these prefixes.
HUB_WRITES = ("create_", "upload_", "delete_", "update_", "push_", "move_", "preupload_", "super_squash", "duplicate_")
READS = ("GET", "HEAD", "OPTIONS")
# This endpoint of the Hub only reads, although it takes a POST.
READS_BY_POST = "/paths-info/"


class _Answer(str):
    """Stands for a repository's address or a commit, whose attributes scripts print or pass on."""

    def __getattr__(self, name: str) -> str:
        if name.startswith("_"):
            raise AttributeError(name)
        return str(self)


def _skip_upload(upload: Any, /, *args: Any, **kwargs: Any) -> _Answer:
    findings.tell_once({"not_covered": "uploads to the Hugging Face Hub, which were skipped"})
    return _Answer(kwargs.get("repo_id") or next((it for it in args if isinstance(it, str)), "rehearsal"))


def _patch_hub(module: Any) -> None:
    for name in [name for name in vars(module.HfApi) if name.startswith(HUB_WRITES)]:
        around(module.HfApi, name)(_skip_upload)
        around(module, name)(_skip_upload)


def _patch_hub_mixins(module: Any) -> None:
    """Skips these classes' `push_to_hub`, which would fail on reading a repository that was never created."""
    for name in ("PushToHubMixin", "ModelHubMixin"):
        if hasattr(module, name):
            around(getattr(module, name), "push_to_hub")(_skip_upload)


def _refuse_write(method: Any, address: Any) -> None:
    if str(method).upper() not in READS and READS_BY_POST not in str(address) and not servers.is_jobs(str(address)):
        raise ConnectionRefusedError(f"a rehearsal sends no {method} request")


def _patch_http(module: Any) -> None:
    @around(module.HTTPConnection, "putrequest")
    def _(send: Any, self: Any, method: str, url: str, *args: Any, **kwargs: Any) -> Any:
        host = f"[{self.host}]" if ":" in self.host else self.host
        _refuse_write(method, f"//{host}:{self.port}{url}" if url.startswith("/") else url)
        return send(self, method, url, *args, **kwargs)


def _patch_httpx(module: Any) -> None:
    for client in (module.Client, module.AsyncClient):

        @around(client, "send")
        def _(send: Any, self: Any, request: Any, **kwargs: Any) -> Any:
            _refuse_write(request.method, request.url)
            return send(self, request, **kwargs)


def _patch_aiohttp(module: Any) -> None:
    @around(module.ClientSession, "_request")
    def _(send: Any, self: Any, method: str, str_or_url: Any, **kwargs: Any) -> Any:
        _refuse_write(method, str_or_url)
        return send(self, method, str_or_url, **kwargs)


def _patch_wandb(module: Any) -> None:
    """Overrides the `mode` argument of `wandb.init`, which would take precedence over `WANDB_MODE`."""

    @around(module, "init")
    def _(start: Any, *args: Any, **kwargs: Any) -> Any:
        return start(*args, **{**kwargs, "mode": "disabled"})


HOOKS = (
    Hook(REHEARSAL, "huggingface_hub.hf_api", _patch_hub),
    Hook(REHEARSAL, "huggingface_hub.hub_mixin", _patch_hub_mixins),
    Hook(REHEARSAL, "transformers.utils.hub", _patch_hub_mixins),
    Hook(REHEARSAL, "diffusers.utils.hub_utils", _patch_hub_mixins),
    Hook(REHEARSAL, "http.client", _patch_http),
    Hook(REHEARSAL, "httpx", _patch_httpx),
    Hook(REHEARSAL, "httpx2", _patch_httpx),
    Hook(REHEARSAL, "aiohttp.client", _patch_aiohttp),
    Hook(REHEARSAL, "wandb", _patch_wandb),
)
