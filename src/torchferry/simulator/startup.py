"""Switching the simulator on: build now, load just before `import torch`, and register just after."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

from torchferry._patch import children, imports
from torchferry._patch.ledger import Patches
from torchferry.errors import SimulatorError
from torchferry.simulator.mac import Mac, oldest_macos

_mac: Mac | None = None


def enable(*, macos: str | None = None, memory: str | int | None = None, keep_linux: bool = False) -> None:
    """Give this process and its children a simulated `mps` device. Call it before torch is imported.

    It cannot be undone. On a Mac, the real device is used instead. The first call with each build of torch compiles
    the simulator, which needs a C++ compiler.

    Args:
        macos: The simulated macOS version, such as "14.5". The default is 15.6.
        memory: The simulated Mac's memory, as "8GB" or a number of bytes. The default is 16GB.
        keep_linux: Simulate only the device. By default workers are spawned, and the script's own code sees macOS.

    Raises:
        SimulatorError: torch is imported already, absent or too old; an argument is malformed; the simulator cannot
            be built; a different Mac is simulated already; or the system is neither Linux nor a Mac with working MPS.

    Examples:
        >>> from torchferry import simulator
        >>> simulator.enable(macos="14.5", memory="8GB")
        >>> import torch
        >>> torch.ones(2, device="mps").device
        device(type='mps', index=0)
    """
    if _mac is not None:
        wanted = Mac.parse(macos, memory)
        differences = (
            macos is not None and wanted.macos != _mac.macos,
            memory is not None and wanted.memory != _mac.memory,
            keep_linux and not _mac.keeps_linux,
        )
        if any(differences):
            raise SimulatorError("another Mac is simulated already; to change it, start a new process")
        return
    settings = prepare(macos, memory, keep_linux, in_this_process=True)
    on_import(settings)
    patches = Patches()
    children.pass_on(patches, {children.SIMULATOR_VARIABLE: settings})
    children.survive_path_changes(patches)


def is_enabled() -> bool:
    """Tell whether this process simulates a Mac.

    Returns:
        True if `mps` is the simulated device. False if it is real hardware, or there is none.

    Examples:
        >>> from torchferry import simulator
        >>> simulator.is_enabled()
        False
        >>> simulator.enable()  # on Linux
        >>> simulator.is_enabled()
        True
    """
    return _mac is not None


def prepare(macos: str | None, memory: str | int | None, keep_linux: bool, in_this_process: bool = False) -> str:
    """Check that the simulator can run here and build it. Returns the settings for `on_import`."""
    mac = Mac.parse(macos, memory, keep_linux)
    if sys.platform not in ("linux", "darwin"):
        raise SimulatorError(f"the simulated Mac runs on Linux, not on {sys.platform}. Use WSL or a container.")
    if sys.platform == "linux":
        from torchferry.simulator import build

        if in_this_process and "torch" in sys.modules:
            raise SimulatorError(
                "too late to simulate a Mac: torch is already imported, and it settles its accelerator on import. "
                "Call torchferry.simulator.enable() before `import torch`, or start with `torchferry simulate`.",
                torch_was_imported=True,
            )
        build.built_core(build.torch_folder())
    return mac.to_text()


def on_import(settings: str, guard: Callable[[Callable[[], object]], object] = lambda step: step()) -> None:
    """Start the simulator when torch is imported. `guard` runs each step, and handles its errors."""
    global _mac
    if sys.platform == "darwin":
        imports.after_import("torch", lambda _: guard(_require_real_mps))
        return
    mac = _mac = Mac.from_text(settings)
    _imitate_the_system(mac)
    loaded: list[Any] = []

    def load(torch: Any) -> None:
        from pathlib import Path

        from torchferry.simulator import build, core

        folder = Path(torch.__file__).parent
        loaded.append(core.Core(build.built_core(folder), folder))
        state = loaded[0].state
        state.macos = mac.macos[0] * 100 + mac.macos[1]
        state.available = mac.macos >= oldest_macos(build.torch_version(folder))
        # A Mac reads this as its library loads, so setting it after `import torch` does nothing.
        loaded.append(os.environ.get("PYTORCH_ENABLE_MPS_FALLBACK", "0").strip() not in ("", "0"))

    def register() -> None:
        from torchferry.simulator import device

        device.install(loaded[0], mac, falls_back=loaded[1])

    imports.before_import("torch", lambda torch: guard(lambda: load(torch)))
    imports.after_import("torch", lambda _: guard(register))


def _imitate_the_system(mac: Mac) -> None:
    from torchferry.simulator import macos, workers

    macos.install(patches := Patches(), mac)
    workers.install(patches, mac)


def _require_real_mps() -> None:
    from torchferry import devices

    if not any(device.type == "mps" for device in devices.available()):
        raise SimulatorError(
            "this Mac has no working MPS, and the simulated one runs only on Linux. Use a Linux machine."
        )
