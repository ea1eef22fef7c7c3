"""One stretch of training, under any trainer: whether it resumes, when it saves, and how it exits."""

from __future__ import annotations

import json
import os
import pickle
import time
from collections.abc import Callable
from typing import Any, NoReturn

from ..core import link
from ..progress import steps
from . import contents, identity, initial_rng, report, saves, seeds, state
from .exiting import exit_after_save
from .ranks import Ranks
from .sigterm import SigtermHandler

# Ranks check for a save request together about this often, and at every step if steps are slower.
SYNC_EVERY_S = 0.2
# These bound the delay when steps suddenly slow down: the steps between checks, and how fast that number grows.
MAX_STEPS_BETWEEN_SYNCS, MAX_SYNC_GROWTH = 100, 2
# Two readings of the clock may be equal.
MIN_ELAPSED_S = 1e-6
# A supervisor that takes longer to answer is assumed gone. The save is complete without it.
SUPERVISOR_TIMEOUT_S = 10.0
# Enough of an error's text for one line of a message.
MAX_ERROR_CHARACTERS = 200


def begin(
    trainer: str,
    trainer_directory: str | None = None,
    unsupported: str | None = None,
    own_checkpoint: object = None,
) -> Training | None:
    """Returns None if this training can't be rescued. Every rank must call it.

    `trainer_directory` is the trainer's own, so it has room for checkpoints. `unsupported` is a reason not to rescue.
    `own_checkpoint` is the path that the script itself would resume from.
    """
    if (plan := state.read_plan()) is None:
        link.log(f"rescue could not read its plan file, so it will not save {trainer}")
        return None
    ranks = Ranks()
    rank = ranks.rank if ranks.dist else os.environ.get("RANK", "0")
    if not state.put(f"trained-{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}-{rank}"):
        # The first training has finished, so remove its save. It could be mistaken for a later training's.
        if (spent := state.read(state.RESUMED)) and state.has(state.COMPLETED):
            saves.remove(spent)
        unsupported = "it is training a second time, and a restart would repeat the first training and what followed it"
    if unsupported := unsupported or _check_in(ranks):
        if plan["resume"] and not state.has(state.RESUMED):
            # Going on would throw the saved steps away.
            raise RuntimeError(f"memwarden cannot resume from {plan['resume']}: {unsupported}")
        report.cannot_save(unsupported)
        return None
    return Training(trainer, plan, ranks, trainer_directory, own_checkpoint)


def _check_in(ranks: Ranks) -> str | None:
    try:
        return ranks.check_in()
    except (RuntimeError, AttributeError, ValueError) as error:
        return f"its ranks can't check in through the process group's store ({type(error).__name__})"


class Training:
    def __init__(
        self, trainer: str, plan: dict[str, Any], ranks: Ranks, trainer_directory: str | None, own_checkpoint: object
    ) -> None:
        self.trainer, self.ranks, self.supervisor = trainer, ranks, plan["supervisor"]
        self.hash_seed, self.accepts_changed_data = plan.get("hash_seed"), plan.get("accept_changed_data", False)
        self.identity = identity.of_this_job(trainer, ranks.count, plan.get("arguments"))
        self.save_root = ranks.broadcast("home", self._choose_save_root(plan, trainer_directory))
        self.resume = ranks.broadcast("resume", self._choose_save(plan, own_checkpoint)) or None
        self.step = int(saves.manifest(self.resume)["step"]) if self.resume else 0
        # Every rank has come this far, so the processes of the set-up have all started.
        self.seeds = seeds.of_this_node()
        self.sigterm: SigtermHandler | None = None
        self._steps_left, self._last_sync = 1, (time.monotonic(), 1)
        link.log(f"rescue follows {trainer} from step {self.step}, and saves to {self.save_root or 'nowhere'}")
        if self.resume:
            state.put(state.RESUMED, self.resume)
            if self.supervisor is not None:
                state.wake(self.supervisor)
            report.event({"kind": "resumed", "step": self.step, "folder": self.resume})

    def _choose_save_root(self, plan: dict[str, Any], trainer_directory: str | None) -> str:
        candidates = [
            plan["home"],
            trainer_directory and os.path.join(os.path.abspath(trainer_directory), "saves"),
            plan["last_resort"],
        ]
        save_root = str(next((path for path in candidates if path and saves.is_usable(path)), ""))
        if save_root and plan["home"] and save_root != plan["home"] and self.ranks.rank == 0:
            report.note(f"--out is memory-backed or can't be written to, so saves go to {save_root}")
        return save_root

    def _choose_save(self, plan: dict[str, Any], own_checkpoint: object) -> str:
        if plan["resume"] and not saves.manifest(plan["resume"]):
            raise RuntimeError(f"memwarden cannot resume: {plan['resume']} was removed since the restart")
        objections = {directory: self._objection(directory, own_checkpoint) for directory in plan["earlier"]}
        chosen = plan["resume"] or next((directory for directory, reason in objections.items() if not reason), "")
        if objections and not chosen and self.ranks.rank == 0:
            report.note(f"{plan['earlier'][0]} is not resumed from: {objections[plan['earlier'][0]]}")
        return str(chosen)

    def _objection(self, directory: str, own_checkpoint: object) -> str | None:
        manifest = saves.manifest(directory)
        if reason := identity.difference(manifest.get("job", {}), self.identity):
            return reason
        is_local = isinstance(own_checkpoint, (str, os.PathLike)) and os.path.exists(own_checkpoint)
        if is_local and os.path.getmtime(str(own_checkpoint)) > manifest["unix_time"]:
            return f"the script's own checkpoint, {own_checkpoint}, is newer"
        return None

    def rank_state(self) -> dict[str, Any]:
        """What this rank kept with the checkpoint that is being resumed."""
        with open(f"{self.resume}/memwarden-rank-{self.ranks.rank}.pickle", "rb") as file:
            return dict(pickle.load(file))

    def ready(self, memory_bytes: int, disk_bytes: int, *, replaces_handler: bool = False) -> None:
        if not self.save_root:
            return report.cannot_save("every directory that a save could go to is memory-backed or can't be written to")
        if not self._save_root_is_shared():
            return report.cannot_save(
                f"its nodes don't share {self.save_root}; give --out a directory that they do share"
            )
        self.sigterm = SigtermHandler(replaces_handler)
        state.put(state.saver(os.getpid()))
        report.event(
            {
                "kind": "ready",
                "by": self.trainer,
                "counts_steps": True,
                "memory_bytes": memory_bytes,
                "disk_bytes": disk_bytes,
            }
        )

    @property
    def is_ready(self) -> bool:
        return self.sigterm is not None

    def _save_root_is_shared(self) -> bool:
        if self.ranks.count == 1:
            return True
        probe = self._new_directory("probe")
        unseen = self.ranks.any(not os.path.isdir(probe))
        if self.ranks.rank == 0:
            saves.remove(probe)
        return not unseen

    def _new_directory(self, name: str) -> str:
        """Creates a directory on rank 0. An error is ignored here, since writing to the directory will fail later."""
        directory = os.path.join(self.save_root, f"{name}-{os.urandom(4).hex()}")
        if self.ranks.rank == 0:
            _error_of(lambda: os.makedirs(directory, mode=0o700))
        return self.ranks.broadcast("folder", directory)

    def end(self, completed: bool = False) -> None:
        if completed:
            state.put(state.COMPLETED)
        sigterm, self.sigterm = self.sigterm, None
        if sigterm is not None:
            state.clear(state.saver(os.getpid()))
            report.event({"kind": "unready", "reason": None})
            sigterm.release()

    def between_steps(
        self, step: int, save: Callable[[str], dict[str, Any]], is_possible: Callable[[], bool] | None = None
    ) -> None:
        """Saves and exits if any rank has been asked to. `save` fills a directory, and gives this rank's state.

        While `is_possible` is false on any rank, a request is left for a later call.
        """
        self._steps_left -= 1
        if self.sigterm is None or self._steps_left > 0:
            return
        agreed = requested = state.has(state.TERMINATE) or state.has(state.SAVE)
        if self.ranks.count > 1:
            (then, interval), now = self._last_sync, time.monotonic()
            fitting = int(SYNC_EVERY_S * interval / max(now - then, MIN_ELAPSED_S))
            proposed = max(1, min(fitting, MAX_SYNC_GROWTH * interval, MAX_STEPS_BETWEEN_SYNCS))
            # Negated, so that the one collective also gives the shortest interval that any rank proposes.
            any_request, negated = self.ranks.all_max(int(requested), -proposed)
            agreed, self._steps_left, self._last_sync = bool(any_request), -negated, (now, -negated)
        if agreed and (is_possible is None or not self.ranks.any(not is_possible())):
            link.log(f"rescue saves at step {step}, as {'this' if requested else 'another'} node asked")
            if not requested:
                report.event({"kind": "asked", "reason": "another node has asked for it"})
            self._save(step, save)

    def in_evaluation(self, step: int, save: Callable[[str], dict[str, Any]], model: Any, weights: str | None) -> None:
        """As `between_steps`, while the model has the `weights` that were sampled as the evaluation began."""
        self.between_steps(step, save, lambda: weights is not None and contents.sample_of_weights(model) == weights)

    def _save(self, step: int, save: Callable[[str], dict[str, Any]]) -> None:
        started = time.monotonic()
        steps.flush()
        directory = self._new_directory(f"step-{step}")

        def write() -> None:
            rank_state = save(directory)
            with open(f"{directory}/memwarden-seeds-{self.ranks.rank}.txt", "w") as text:
                text.write(self.seeds)
            initial_rng.pass_on(directory)
            with open(f"{directory}/memwarden-rank-{self.ranks.rank}.pickle", "wb") as file:
                pickle.dump(rank_state, file, protocol=4)

        def flush() -> None:
            if self.ranks.rank > 0:
                saves.flush(directory)

        def write_manifest() -> None:
            if self.ranks.rank == 0:
                saves.write_manifest(directory, step, self.identity, self.hash_seed)

        for stage in (write, flush, write_manifest):
            problem = _error_of(stage)
            if self.ranks.any(problem is not None):
                if self.ranks.rank == 0:
                    saves.remove(directory)
                report.event(
                    {"kind": "failed", "reason": f"{problem or 'another rank could not save'}; the job goes on unsaved"}
                )
                return self.end()
        terminated = self.ranks.any(state.has(state.TERMINATE))
        self.ranks.leave()
        seconds = round(time.monotonic() - started, 3)
        if self.supervisor is None:
            size = sum(saves.manifest(directory).get("files", {}).values())
            report.event({"kind": "saved", "step": step, "folder": directory, "bytes": size, "seconds": seconds})
        self._exit({"directory": directory, "seconds": seconds, "terminated": terminated})

    def stop_if_data_differs(self, difference: str | None) -> None:
        """Stops a resume whose data has changed. Every rank must call it.

        Training on would give a wrong result, such as one that used held-out rows or other labels.
        """
        (source,) = self.ranks.all_max(self.ranks.rank if difference else -1)
        if source < 0:
            return
        difference = self.ranks.broadcast("difference", difference or "", source)
        if self.accepts_changed_data:
            return report.inexact_resume(f"its training data has changed: {difference}")
        if self.supervisor is None:
            raise RuntimeError(f"memwarden cannot resume from {self.resume}, as the data has changed: {difference}")
        state.put(state.saver(os.getpid()))
        self.ranks.any(True)
        self.ranks.leave()
        self._exit({"directory": self.resume, "seconds": 0, "terminated": False, "changed_data": difference})

    def _exit(self, message: dict[str, Any]) -> NoReturn:
        if self.supervisor is not None:
            if self.ranks.leaves_after_first():
                state.wait_for(state.EXITING, SUPERVISOR_TIMEOUT_S)
            state.put(state.EXITING, json.dumps(message))
            state.wake(self.supervisor)
            state.wait_for(state.MAY_EXIT, SUPERVISOR_TIMEOUT_S)
        # Exit handlers are skipped under Ray, whose handler shuts its worker down while threads still use it.
        exit_after_save(exit_handlers=self.supervisor is not None)


def _error_of(action: Callable[[], object]) -> str | None:
    """What went wrong, if anything did. A failed save must not end a job that might yet finish."""
    try:
        action()
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())[:MAX_ERROR_CHARACTERS]}"
    return None
