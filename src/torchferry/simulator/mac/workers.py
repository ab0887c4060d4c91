"""Other processes as macOS has them: workers are spawned, and tensors are shared through files."""

from __future__ import annotations

import functools
import sys
from typing import Any

from torchferry._patch.ledger import Patches
from torchferry.simulator.mac import audience
from torchferry.simulator.mac.settings import Mac


def install(patches: Patches, mac: Mac) -> None:
    patches.when_imported("multiprocessing.queues", functools.partial(_deliver_sending_errors, patches))
    if not mac.keeps_linux:
        patches.when_imported("multiprocessing.context", functools.partial(_spawn_by_default, patches))
        patches.when_imported("multiprocessing.queues", lambda module: patches.wrap(module.Queue, "qsize", _make_qsize))
        patches.when_imported("torch.multiprocessing", functools.partial(_share_through_files, patches))


def _spawn_by_default(patches: Patches, contexts: Any) -> None:
    patches.set(contexts._default_context, "_default_context", contexts._concrete_contexts["spawn"])
    for kind in (contexts.BaseContext, contexts.DefaultContext):
        patches.wrap(kind, "get_all_start_methods", lambda _: lambda context: ["spawn", "fork", "forkserver"])


def _share_through_files(patches: Patches, module: Any) -> None:
    patches.set(module, "_sharing_strategy", "file_system")
    patches.set(module, "_all_sharing_strategies", {"file_system"})


def _make_qsize(original: Any) -> Any:
    def qsize(queue: Any) -> int:
        if audience.is_own_code(sys._getframe().f_back):
            raise NotImplementedError  # macOS has no sem_getvalue, and Python gives no message
        return original(queue)

    return qsize


def _deliver_sending_errors(patches: Patches, queues: Any) -> None:
    """Make a queue's reader raise if an MPS tensor cannot be sent. On a Mac it is dropped, and the reader hangs."""

    def make(report: Any) -> Any:
        def on_error(queue: Any, error: Exception, item: Any) -> None:
            if "only available on CPU" not in str(error):
                return report(error, item)
            queue._sem.acquire(False)  # the dropped item's place
            return queue._buffer.appendleft(_RaisesOnArrival(str(error)))

        return on_error

    patches.wrap(queues.Queue, "_on_queue_feeder_error", make)


class _RaisesOnArrival:
    def __init__(self, message: str) -> None:
        self._message = message

    def __reduce__(self) -> Any:
        return _raise, (self._message,)


def _raise(message: str) -> None:
    raise RuntimeError(f"{message}. Another process tried to send an MPS tensor; on a Mac, this one waits for ever.")
