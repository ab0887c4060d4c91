"""Every exception and warning that torchferry raises. Messages are for people; programs read the attributes."""


class TorchferryError(RuntimeError):
    """The base of torchferry's errors. Keyword arguments set the attributes that the class declares.

    Attributes:
        cure: What to do about it, where that is known apart from the message.
    """

    cure: str = ""

    def __init__(self, *args: object, **facts: object) -> None:
        super().__init__(*args)
        for name, value in facts.items():
            if not hasattr(type(self), name):
                raise TypeError(f"{type(self).__name__} has no attribute {name!r}")
            setattr(self, name, value)


class DeviceError(TorchferryError):
    """The device asked for is absent or does not work.

    Attributes:
        requested: The device that was asked for.
        available: The devices that work here.
    """

    requested: str = ""
    available: tuple[str, ...] = ()


class UnsupportedError(TorchferryError):
    """A feature cannot be honoured on this device or this release of torch.

    Attributes:
        rule: The rule that refused it, for `torchferry rule NAME`. Empty if the release of torch is the cause.
        operator: What was called.
    """

    rule: str = ""
    operator: str = ""


class StrictError(TorchferryError):
    """Strict mode refused a change of results, or a fallback to the CPU.

    Attributes:
        rule: The rule that would have made the change, for `torchferry rule NAME`.
        operator: What was called.
    """

    rule: str = ""
    operator: str = ""


class SimulatorError(TorchferryError):
    """The simulated Mac cannot start.

    Attributes:
        torch_was_imported: Whether the cause is that torch had been imported already.
    """

    torch_was_imported: bool = False


class ExportError(TorchferryError):
    """A model cannot be exported, or its program saved, as asked."""


class CheckpointError(TorchferryError):
    """A checkpoint cannot be written or read."""


class CheckpointIOError(CheckpointError, OSError):
    """The system refused to read or write the file: a full disk, say. `errno` tells why."""


class CheckpointNotFoundError(CheckpointIOError, FileNotFoundError):
    """The file, or the folder to write it in, does not exist."""


class DamagedCheckpointError(CheckpointError):
    """The file is empty, cut short, altered, or not a checkpoint at all."""


class UnsafeCheckpointError(CheckpointError):
    """The file names a class or function that the caller has not allowed."""


class UnsupportedCheckpointError(CheckpointError):
    """The file looks whole, but needs a newer torch or torchferry, or another loader."""


class UnsavableError(CheckpointError):
    """The object holds something that could not be read back."""


class CheckpointMismatchError(CheckpointError):
    """The checkpoint does not fit the objects that it should restore."""


class TorchferryWarning(UserWarning):
    """Something ran differently from how it was asked for."""
