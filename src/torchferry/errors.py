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
    """A simulated device cannot start.

    Attributes:
        torch_was_imported: Whether the cause is that torch had been imported already.
    """

    torch_was_imported: bool = False


class ExportError(TorchferryError):
    """A model cannot be exported, or its program saved, as asked.

    Attributes:
        names: The model's attributes that are the cause, such as `blocks.0.gains[1]`.
    """

    names: tuple[str, ...] = ()


class CheckpointError(TorchferryError):
    """A checkpoint cannot be written or read.

    Attributes:
        path: The file or folder. Empty for a file object that has no name.
        keys: Every key concerned, such as `model.layers[1]`. Empty if the fault is not in particular keys.
        cure: The advice that the message gives, if it gives any.

    Examples:
        >>> import torchferry as ferry
        >>> try:
        ...     ferry.save({"config": {"hook": lambda: None}}, "state.pt")
        ... except ferry.CheckpointError as error:
        ...     error.path, error.keys
        ('state.pt', ('config.hook',))
    """

    path: str = ""
    keys: tuple[str, ...] = ()


class CheckpointIOError(CheckpointError, OSError):
    """The operating system could not read or write the file, for example because the disk is full.

    Attributes:
        errno: The operating system's error number.
    """

    errno: int | None = None  # declared again because pickle drops OSError's own


class CheckpointNotFoundError(CheckpointIOError, FileNotFoundError):
    """The file, or the folder to write it in, does not exist."""


class DamagedCheckpointError(CheckpointError):
    """The file is empty, cut short, altered, or not a checkpoint at all."""


class UnsafeCheckpointError(CheckpointError):
    """The file names a class or function that the caller has not allowed.

    Attributes:
        name: Its dotted name, as `allow` takes it. Empty if a pickle instruction was refused instead.
    """

    name: str = ""


class UnsupportedCheckpointError(CheckpointError):
    """The file looks whole, but needs a newer torch or torchferry, or another loader."""


class UnsavableError(CheckpointError):
    """The object holds something that could not be read back."""


class CheckpointMismatchError(CheckpointError):
    """The checkpoint does not match the objects that it should restore."""


class CheckpointConflictError(CheckpointError):
    """Saving would overwrite or hide checkpoints that this run does not continue."""


class UnresumableLoaderError(CheckpointError, TypeError):
    """A data loader could not resume at the same sample with the same random draws."""


class TorchferryWarning(UserWarning):
    """Something ran differently from how it was asked for."""
