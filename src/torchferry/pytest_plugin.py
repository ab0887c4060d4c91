"""`pytest --simulate-mps`, the `torchferry_device` fixture and the `mps` marker. Without them, this does nothing."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pytest

from torchferry.errors import SimulatorError

if TYPE_CHECKING:
    import torch


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("torchferry").addoption(
        "--simulate-mps", action="store_true", help="give the tests a simulated Mac's mps device"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Before any conftest.py can import torch. xdist's workers inherit the simulator as any child does."""
    if early_config.known_args_namespace.simulate_mps:
        from torchferry import simulator

        try:
            simulator.enable()
        except SimulatorError as error:
            hint = (
                " Another plugin imported it: use `torchferry simulate -m pytest`." if error.torch_was_imported else ""
            )
            raise pytest.UsageError(f"--simulate-mps: {error}{hint}") from None


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "mps: needs an mps device, real or simulated; skipped where there is none")


def pytest_report_header(config: pytest.Config) -> str | None:
    if not config.getoption("simulate_mps"):
        return None
    from torchferry import simulator

    return f"torchferry: mps is {'simulated on the CPU' if simulator.is_enabled() else 'the real device'}"


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "torchferry_device" in metafunc.fixturenames:
        from torchferry import devices

        present = devices.available()
        if metafunc.definition.get_closest_marker("mps"):
            present = [device for device in present if device.type == "mps"] or present
        names = [str(device).removesuffix(":0") for device in present]
        metafunc.parametrize("torchferry_device", present, ids=names, indirect=True)


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("mps"):
        from torchferry import devices

        if not any(device.type == "mps" for device in devices.available()):
            pytest.skip("needs an mps device; on Linux, pass --simulate-mps")


@pytest.fixture
def torchferry_device(request: Any) -> torch.device:
    """Runs the test once on each device that is present."""
    return request.param
