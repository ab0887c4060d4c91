"""Reporting errors that end a thread or a worker process. Python only prints them, and may still exit with 0."""

from __future__ import annotations

import threading
import traceback
from collections.abc import Callable
from typing import Any

from torchferry._patch.ledger import Patches
from torchferry.findings import callsite
from torchferry.launch.reporting import cures


def install(patches: Patches, report: Callable[[BaseException], object]) -> None:
    def make_run(run: Callable[[], object]) -> Callable[[], None]:
        def watched() -> None:
            try:
                run()
            except Exception as error:
                # A library's own threads often die of a closed pipe as the program ends.
                is_the_scripts = any(callsite.is_own(frame) for frame, _ in traceback.walk_tb(error.__traceback__))
                if is_the_scripts or cures.of(error):
                    report(error)
                raise

        return watched

    def make_bootstrap(original: Any) -> Any:
        def bootstrap(worker: Any, *args: Any, **kwargs: Any) -> Any:
            worker.run = make_run(worker.run)
            try:
                return original(worker, *args, **kwargs)
            finally:
                del worker.run

        return bootstrap

    patches.wrap(threading.Thread, "_bootstrap", make_bootstrap)
    patches.when_imported(
        "multiprocessing.process", lambda module: patches.wrap(module.BaseProcess, "_bootstrap", make_bootstrap)
    )
