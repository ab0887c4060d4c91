"""Every exception and warning that torchferry raises."""


class TorchferryError(RuntimeError):
    """The base of torchferry's errors."""


class DeviceError(TorchferryError):
    """The device asked for is absent or does not work."""


class UnsupportedError(TorchferryError):
    """A feature cannot be honoured on this device or this release of torch."""


class StrictError(TorchferryError):
    """A downcast, fallback or precision change was needed in strict mode."""


class SimulatorError(TorchferryError):
    """The simulated Mac cannot start."""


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
