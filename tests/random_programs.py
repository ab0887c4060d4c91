"""Seeded random CUDA programs. `python random_programs.py FIRST LAST` prints what each leaves in its variables.

Every tensor is 2 x 2, and the generator tracks its side, so each program is valid on a real GPU.
"""

import json
import multiprocessing
import random
import sys

PRELUDE = """
import copy, io, numpy as np, torch
device = torch.device("cuda")
net = torch.nn.Linear(2, 2)
with torch.no_grad():
    net.weight.copy_(torch.tensor([[0.5, -0.25], [0.25, 0.5]])), net.bias.zero_()
optimizer = torch.optim.SGD(net.parameters(), lr=0.125, momentum=0.5)
h0, a0 = torch.tensor([[1.0, 2], [3, 4]]), np.float32([[5, 6], [7, 8]])
g0 = torch.ones(2, 2, device=device)
net.cuda()
facts = []
def reloaded(tensor, place):
    torch.save(tensor, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, map_location=place)
def train(batch):
    optimizer.zero_grad()
    net(batch.clamp(-1, 1)).sin().mean().cpu().backward()
    optimizer.step()
"""

# In these, {g} is a tensor on the GPU, {h} one on the host, {a} an array, and {x} a tensor on either side.
ON_THE_GPU = """
    {x}.cuda() | {x}.to("cuda") | {x}.to(device, non_blocking=True) | {x}.to(0) | {x}.to({g}) | {x}.to({g}.device)
    {x}.to(device=device, dtype=torch.float32) | {x}.type_as({g}) | {x}.type({g}.type())
    {x}.type(torch.cuda.FloatTensor) | torch.zeros(2, 2, device={g}.device) | reloaded({x}, {g}.device)
    torch.as_tensor({x}, device=device) | torch.asarray({x}, device={g}.device) | torch.as_tensor({a}, device="cuda")
    torch.tensor({a}, device=device) | torch.cuda.FloatTensor({a}) | torch.from_numpy({a}).cuda() | {g}.new_tensor({a})
    torch.ones_like({x}, device="cuda") | reloaded({x}, device) | {x}.to(net.weight.device) | {x}.half().cuda().float()
    net.weight.detach() | net.weight.data | net.state_dict()["weight"] | net({g}).detach() | {g} * torch.tensor(0.5)
"""
ON_THE_HOST = """
    {x}.cpu() | {x}.to("cpu") | {x}.to(torch.device("cpu")) | {x}.to({h}) | {x}.to({h}.device) | {x}.type_as({h})
    {x}.type(torch.FloatTensor) | {x}.type({h}.type()) | torch.as_tensor({x}, device="cpu") | torch.from_numpy({a})
    torch.as_tensor({a}) | torch.tensor({a}) | torch.Tensor({a}) | torch.ones(2, 2) | reloaded({x}, "cpu")
    net.weight.detach().cpu() | copy.deepcopy(net).cpu().weight.data | {x}.detach().to("cpu", copy=True)
    torch.FloatTensor({a}) | torch.FloatTensor({x}.tolist()) | reloaded({x}, torch.device("cpu"))
"""
ON_ONE_SIDE = """
    {s}[:] | {s}.t() | {s}.detach() | {s}.data | {s}.contiguous() | {s}.float() | {s}.reshape(4).view(2, 2)
    {s} + {s} | {s} * 0.5 | ({s} @ {s}).clamp(-9, 9) | torch.stack([{s}[0], {s}[1]]) | {s}[[1, 0]] | copy.deepcopy({s})
    torch.zeros_like({s}) | {s}.new_ones(2, 2) | {s}.sort().values | torch.as_tensor({s}) | {s}.to(torch.float32)
    {s}.long().float() | torch.where({s} > 1, {s}, {s}) | {s}.flip(0).relu_() | {s}.clone()
"""
ARRAYS = "{h}.numpy() | {x}.cpu().numpy() | np.asarray({h}) | np.array({x}.tolist(), 'float32')"
WRITES = """
    {x}.add_(1) | {x}.mul_(0.5) | {x}[0] = 3 | {x}.copy_({x}.clone()) | {a}[1] += 1 | {x}.data.sub_(2) | train({g})
    net.load_state_dict(dict(weight={x}.clamp(-1, 1)), strict=False) | net.to(device) | facts.append({x}.is_cuda)
"""
IN_A_REGION = "{s} @ {s} | {s}.half().sum() | {s}.half().clamp(-9, 9).exp() | {s}.half() + {s} | {s}.half().softmax(0)"


class Program:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.names = {"g": ["g0"], "h": ["h0"], "a": ["a0"]}
        self.has_loop = seed % 2  # long enough for torchferry to stop following each operator

    def source(self):
        lines = self.statements(6)
        if not self.has_loop:
            return PRELUDE + "\n".join([*lines, *self.statements(12)])
        lines += ["for step in range(70):", "    train(g0)", *(f"    {line}" for line in self.statements(8))]
        # Sides are guessed after a loop, and only a guess about memory can be noticed and reported.
        return PRELUDE + "\n".join([*lines, *(line for line in self.statements(8) if "facts" not in line)])

    def statements(self, count):
        return [self.statement() for _ in range(count)]

    def statement(self):
        side = self.random.choice("gh")
        choices = [("g", ON_THE_GPU), ("h", ON_THE_HOST), (side, ON_ONE_SIDE), ("a", ARRAYS), (None, WRITES)]
        kind, templates = self.random.choices([*choices, (None, IN_A_REGION)], [4, 4, 4, 1, 6, 1])[0]
        template = self.random.choice(templates.strip().replace("\n", "|").split("|")).strip()
        code = template.replace("{s}", f"{{{side}}}").format_map(self)
        if templates is IN_A_REGION:
            return f"with torch.autocast('cuda'): facts.append(str(({code}).dtype))"
        if kind is None:
            return code
        self.names[kind].append(name := f"{kind}{len(self.names[kind])}")
        return f"{name} = {code}"

    def __getitem__(self, kind):
        names = self.names[self.random.choice("gh") if kind == "x" else kind]
        return self.random.choice(names[-3:] if self.random.random() < 0.7 else names)


def outcome(seed):
    program, variables = Program(seed), {}
    exec(compile(program.source(), f"<program {seed}>", "exec"), variables)
    values = {name: variables[name].tolist() for names in program.names.values() for name in names}
    return {"values": {**values, "weight": variables["net"].weight.tolist()}, "facts": variables["facts"]}


if __name__ == "__main__":
    import torch._dynamo  # noqa: F401  # once, for every program's optimizer

    # A process for each, so that none profits from what torchferry learned in another.
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        print(json.dumps(pool.map(outcome, range(*map(int, sys.argv[1:])), chunksize=1)))
