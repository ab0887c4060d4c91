"""What keeps torchrun's ranks from meeting on a laptop."""

from __future__ import annotations

from typing import Any

import torch

from torchferry._patch.conditions import Releases, When
from torchferry._patch.interceptor import Function
from torchferry._patch.ledger import Patches
from torchferry.findings.log import Log
from torchferry.findings.rules import Rule
from torchferry.fixes.definition import fix

ONE_NODE = Rule(
    "one-node",
    "substitute",
    "The ranks of one node meet on loopback. torchrun would use the machine's name, which often does not resolve.",
    "Pass `--local-addr 127.0.0.1` to torchrun.",
)


@fix(
    ONE_NODE,
    when=When("cpu", "mps", "xpu", torch=Releases("2.0")),
    issue=None,
    verified="cpu",
    reproducer="""
    from torch.distributed.launcher.api import LaunchConfig
    assert LaunchConfig(min_nodes=1, max_nodes=1, nproc_per_node=2).local_addr == '127.0.0.1'
    assert LaunchConfig(min_nodes=1, max_nodes=2, nproc_per_node=2).local_addr is None
    """,
)
def install_loopback(patches: Patches, log: Log) -> None:
    def make(original: Function) -> Function:
        def finish(config: Any) -> None:
            original(config)
            if config.max_nodes == 1 and not config.local_addr:
                config.local_addr = "127.0.0.1"

        return finish

    patches.when_imported(
        "torch.distributed.launcher.api", lambda api: patches.wrap(api.LaunchConfig, "__post_init__", make)
    )


WITHOUT_LIBUV = Rule(
    "without-libuv",
    "substitute",
    "A `TCPStore` does without libuv where torch is built without it, as on Windows.",
    "Set USE_LIBUV=0, and start the ranks yourself: torchrun does not read it.",
    "did without libuv",
)


@fix(
    WITHOUT_LIBUV,
    when=When(torch=Releases("2.4")),
    issue=139990,
    verified="upstream",
    reproducer="torch.distributed.TCPStore('127.0.0.1', 0, is_master=True).set('key', 'value')",
)
def install_stores(patches: Patches, log: Log) -> None:
    def make(original: Function) -> Function:
        def init(store: Any, *args: Any, **kwargs: Any) -> None:
            try:
                return original(store, *args, **kwargs)
            except RuntimeError as error:
                if "use_libuv was requested" not in str(error):
                    raise
                log.record(WITHOUT_LIBUV, "TCPStore", problem=f"{type(error).__name__}: {error}")
            return original(store, *args, **{**kwargs, "use_libuv": False})

        return init

    if torch.distributed.is_available():
        patches.wrap(torch.distributed.TCPStore, "__init__", make)
