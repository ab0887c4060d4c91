"""The time that unscaling, checking and updating add to an optimizer step, beside torch's and Thinc's scalers."""

import torch
from measuring import compare, finish, report, seconds
from thinc.shims.pytorch_grad_scaler import PyTorchGradScaler

import torchferry as ferry


class Idle(torch.optim.Optimizer):
    """Its step is free, so all that is timed is what a scaler adds."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.step = lambda: None


for size, target, repeats in ((256, 0.7, 50), (65_536, 1.0, 3)):
    parameters = [torch.nn.Parameter(torch.ones(size)) for _ in range(300)]
    for parameter in parameters:
        parameter.grad = torch.zeros(size)

    def timer(scaler, optimizer=Idle(parameters), repeats=repeats):  # noqa: B008
        scaler.scale(torch.ones(()))
        return lambda: seconds(lambda: (scaler.step(optimizer), scaler.update()), repeats)

    def time_thinc(scaler=PyTorchGradScaler(True), parameters=parameters, repeats=repeats):  # noqa: B008
        return seconds(lambda: (scaler.unscale([p.grad for p in parameters]), scaler.update()), repeats)

    times = compare(150, ours=timer(ferry.GradScaler()), torch=timer(torch.amp.GradScaler("cpu")), thinc=time_thinc)
    report(f"300 tensors of {size}, ours / torch's", times["ours"] / times["torch"], target)
    report(f"300 tensors of {size}, ours / Thinc's", times["ours"] / times["thinc"], 1.0)
finish()
