"""The findings that CUDA graphs give."""

from torchferry.findings.rules import Rule

CUDA_GRAPH = Rule(
    "cuda-graph",
    "cuda",
    "A CUDA graph is recorded and replayed operator by operator, at about the speed of the same code without one.",
    "Use the graph only `if torch.cuda.is_available()`, and otherwise run its code directly on each step.",
    "replayed operator by operator",
    "RuntimeError: Tried to instantiate dummy base class CUDAGraph",
)
GRAPH_CAPTURE = Rule(
    "graph-capture",
    "refused",
    "A CUDA graph is used in a way that CUDA forbids, or holds work that torchferry cannot record.",
    "Move it out of the capture.",
)
