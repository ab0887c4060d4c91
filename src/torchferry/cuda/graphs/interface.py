"""The classes that take the place of torch's own for CUDA graphs."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any

from torchferry import _release
from torchferry.cuda.api.answers import Answers
from torchferry.cuda.graphs.rules import CUDA_GRAPH, GRAPH_CAPTURE
from torchferry.errors import UnsupportedError
from torchferry.findings import callsite, enclosure

if TYPE_CHECKING:
    from torchferry.cuda.graphs.capture import Capture
    from torchferry.cuda.graphs.program import Program

_ERROR_MODES = ("global", "thread_local", "relaxed")


class Graphs:
    """What the graphs of one redirect share."""

    def __init__(self, answers: Answers) -> None:
        self.answers, self.target = answers, answers.target
        self.capture: Capture | None = None
        self._pools = itertools.count(1)

    def admit(self, operator: str) -> None:
        """Record an entry point's use of graphs, or refuse it. Code that only probes, and sees no CUDA, finds none."""
        if not self.target.caller_sees_cuda() and enclosure.is_probing(RuntimeError, callsite.caller()):
            raise RuntimeError(f"{operator} needs a CUDA device")
        if not _release.CAN_PAUSE_COMPILED_CODE:
            feature = "CUDA graph capture before torch 2.6"
            raise self.target.refuse(operator, feature, "Upgrade torch, or turn the script's CUDA graph option off.")
        self.target.log.record(CUDA_GRAPH, operator)

    def new_pool(self) -> tuple[int, int]:
        """Return a new pool's handle. It is only a name, since graphs share no memory here."""
        return 0, next(self._pools)

    def misuse(self, method: str, problem: str, cure: str) -> UnsupportedError:
        return self.target.log.refusal(GRAPH_CAPTURE, f"CUDAGraph.{method}", problem, cure)

    def abandon_capture(self) -> None:
        if self.capture:
            self.capture.abandon()
        self.capture = None


class CUDAGraph:
    _graphs: Graphs
    _replaces: type
    _capture: Capture | None = None
    _program: Program | None = None
    _pool: Any = None

    @callsite.entry_point
    def __init__(self, keep_graph: bool = False, num_rng_states: int = 8) -> None:
        self._graphs.admit("torch.cuda.CUDAGraph")

    def capture_begin(
        self, pool: Any = None, capture_error_mode: str = "global", check_input_liveness: bool = False
    ) -> None:
        """Start recording. `check_input_liveness` is ignored, since the graph holds its inputs' memory."""
        from torchferry.cuda.graphs.capture import Capture

        graphs = self._graphs
        if capture_error_mode not in _ERROR_MODES:
            problem = f"Unknown capture error mode {capture_error_mode!r}"
            raise graphs.misuse("capture_begin", problem, f"Use one of {', '.join(_ERROR_MODES)}.")
        if graphs.capture:
            raise graphs.misuse("capture_begin", "Another capture is under way", "End it first.")
        if self._program:
            problem = "This CUDAGraph already owns a captured graph"
            raise graphs.misuse("capture_begin", problem, "Call `reset()` first.")
        if graphs.answers.current_stream() is graphs.answers.default_stream():
            problem = "CUDA graphs must be captured on a non-default stream"
            raise graphs.misuse("capture_begin", problem, "Use `with torch.cuda.graph(...)`.")
        self._pool = graphs.new_pool() if pool is None else pool
        self._capture = graphs.capture = Capture(graphs.answers)

    def capture_end(self) -> None:
        if self._capture is None:
            raise self._graphs.misuse("capture_end", "This CUDAGraph is not capturing", "Call `capture_begin()` first.")
        capture, self._capture, self._graphs.capture = self._capture, None, None
        self._program = capture.finish()

    def instantiate(self) -> None:
        self._captured("instantiate")

    def replay(self) -> None:
        if self._graphs.capture and self._graphs.capture.is_recording():
            problem = "A graph cannot be replayed in a capture"
            raise self._graphs.misuse("replay", problem, "Run its code there instead.")
        run, follower = self._captured("replay").run, self._graphs.target.follower
        follower.guard.call(run, (), {}) if follower else run()

    def reset(self) -> None:
        if self._capture:
            self._graphs.abandon_capture()
        self._capture = self._program = None

    def pool(self) -> Any:
        self._captured("pool")
        return self._pool

    def pools(self) -> list[Any]:
        return [self.pool()]

    def register_generator_state(self, generator: Any) -> None:
        """Nothing to do: each replay draws from the generators that the capture named."""

    def enable_debug_mode(self) -> None:
        """Nothing to do until `debug_dump`, which is refused."""

    def __getattr__(self, name: str) -> Any:
        """Refuse torch's other methods when they are called, since they deal with the driver's own graph."""
        if name.startswith("_") or not hasattr(self._replaces, name):
            raise AttributeError(f"'CUDAGraph' object has no attribute {name!r}")

        def refuse(*args: Any, **kwargs: Any) -> None:
            raise self._graphs.target.refuse(f"CUDAGraph.{name}", "This part of CUDA graphs", "Leave the call out.")

        return refuse

    def _captured(self, method: str) -> Program:
        if self._program is None:
            problem = f"`{method}` was called without a preceding successful capture"
            raise self._graphs.misuse(method, problem, "Capture the graph first.")
        return self._program


class CaptureBlock:
    """Stands in for `torch.cuda.graph`. It ignores annotations, which only label a GPU's profile."""

    default_capture_stream: Any = None

    def __init__(
        self,
        cuda_graph: CUDAGraph,
        pool: Any = None,
        stream: Any = None,
        capture_error_mode: str = "global",
        enable_annotations: bool = False,
        check_input_liveness: bool = False,
    ) -> None:
        self.cuda_graph, self.capture_error_mode, self._pool = cuda_graph, capture_error_mode, pool
        self._answers = cuda_graph._graphs.answers
        self.capture_stream = self._answers.Stream() if stream is None else stream

    def __enter__(self) -> None:
        self._outer_stream = self._answers.current_stream()
        self._answers.set_stream(self.capture_stream)
        try:
            self.cuda_graph.capture_begin(self._pool, capture_error_mode=self.capture_error_mode)
        except BaseException:
            self._answers.set_stream(self._outer_stream)
            raise

    def __exit__(self, error_type: Any, *error: Any) -> None:
        self._answers.set_stream(self._outer_stream)
        if error_type is None:
            self.cuda_graph.capture_end()
        else:
            self.cuda_graph.reset()


class AcceleratorGraph(CUDAGraph):
    """`torch.accelerator.Graph`, which is its own `with` block."""

    @callsite.entry_point
    def __init__(self, keep_graph: bool = False, *, pool: Any = None, capture_error_mode: str = "default") -> None:
        self._graphs.admit("torch.accelerator.Graph")
        self._options = pool, "global" if capture_error_mode == "default" else capture_error_mode

    def capture_begin(self, *args: Any, **kwargs: Any) -> None:
        super().capture_begin(*(args or self._options[:1]), **(kwargs or {"capture_error_mode": self._options[1]}))

    def __enter__(self) -> None:
        self._block = CaptureBlock(self, self._options[0], capture_error_mode=self._options[1])
        self._block.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._block.__exit__(*error)
