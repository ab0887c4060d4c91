"""Seeded random CUDA programs. `python random_programs.py FIRST LAST` prints what each leaves in its variables.

Every tensor is 2 x 2, and the generator tracks its side, so each program is valid on a machine with two GPUs.
"""

import json
import random
import sys

PRELUDE = """
import copy, io, json, pickle, numpy as np, torch
from concurrent.futures import ThreadPoolExecutor
device, named = torch.device("cuda"), json.loads('{"host": "cpu", "first": "cuda:0", "second": "cuda:1"}')
torch.manual_seed(SEED)
net = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(net.parameters(), lr=0.125, momentum=0.5)
h0, a0 = torch.tensor([[1.0, 2], [3, 4]]), np.float32([[5, 6], [7, 8]])
g0, k0 = torch.ones(2, 2, device=device), torch.eye(2, device=1)
net.cuda()
w0, v0 = torch.full((2, 2), 1e9, dtype=torch.float64, device=device), torch.from_numpy(np.eye(2) / 3)
facts = []
def reloaded(tensor, place=None):
    torch.save(tensor, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, map_location=place)
def train(batch):
    optimizer.zero_grad()
    net(batch.clamp(-1, 1)).sin().mean().cpu().backward()
    optimizer.step()
def in_a_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()
def in_a_hook(tensor, function):
    results, leaf = [], tensor.clone().requires_grad_()
    leaf.register_hook(lambda gradient: results.append(function(gradient)))
    leaf.to(named["second"]).square().sum().backward()
    return results[0]
def gradient_of(tensor):
    (leaf := tensor.clone().requires_grad_()).cuda().mul(2).sum().backward()
    return leaf.grad
def wide_gradient_of(tensor):
    (leaf := tensor.clone().requires_grad_()).cuda().double().add(1e9).square().sum().backward()
    return leaf.grad / 2e9
compiled_move = torch.compile(lambda x, like: x.to(like.device), backend="eager")
compiled_product = torch.compile(lambda x: x * 0.5, backend="eager")
"""

# In these, {g} is a tensor on the first GPU, {k} one on the second, {h} one on the host, and {x} any of them. {a} is an
# array, and each {s} in a template is a tensor of the same side.
ON_THE_FIRST_GPU = """
    {x}.cuda() | {x}.to("cuda") | {x}.to(device, non_blocking=True) | {x}.to(0) | {x}.to(named["first"])
    {x}.to(device=device, dtype=torch.float32) | {h}.type({g}.type()) | {h}.type(torch.cuda.FloatTensor)
    torch.as_tensor({h}, device=device) | torch.as_tensor({a}, device="cuda") | torch.tensor({a}, device=device)
    torch.cuda.FloatTensor({a}) | torch.from_numpy({a}).cuda() | torch.ones_like({x}, device="cuda")
    reloaded({x}, device) | {x}.to(net.weight.device) | {x}.half().cuda().float() | net.weight.detach()
    net.weight.data | net.state_dict()["weight"] | net({g}).detach() | {x}.to({k}.device.type)
"""
ON_THE_SECOND_GPU = """
    {x}.cuda(1) | {x}.to("cuda:1") | {x}.to(named["second"]) | {x}.to(torch.device("cuda", 1)) | reloaded({x}, "cuda:1")
    copy.deepcopy(net).cuda(1).weight.data | {x}.to({k}.get_device()) | {k}.type(torch.cuda.FloatTensor)
"""
ON_THE_HOST = """
    {x}.cpu() | {x}.to("cpu") | {x}.to(torch.device("cpu")) | {x}.to(named["host"]) | {x}.type(torch.FloatTensor)
    {x}.type({h}.type()) | torch.as_tensor({x}, device="cpu") | torch.from_numpy({a}) | torch.as_tensor({a})
    torch.tensor({a}) | torch.Tensor({a}) | torch.ones(2, 2) | reloaded({x}, "cpu") | net.weight.detach().cpu()
    copy.deepcopy(net).cpu().weight.data | {x}.detach().to("cpu", copy=True) | torch.FloatTensor({a})
    torch.FloatTensor({x}.tolist()) | reloaded({x}, torch.device("cpu")) | torch.rand(2, 2) | torch.randn_like({h})
    torch.nn.functional.dropout({h}) | torch.zeros(2, 2, device=named["host"]) | {h}.pin_memory()
"""
ON_ONE_SIDE = """
    {s}[:] | {s}.t() | {s}.detach() | {s}.data | {s}.contiguous() | {s}.float() | {s}.reshape(4).view(2, 2)
    {s} + {s} | {s} * 0.5 | ({s} @ {s}).clamp(-9, 9) | torch.stack([{s}[0], {s}[1]]) | {s}[[1, 0]] | copy.deepcopy({s})
    torch.zeros_like({s}) | {s}.new_ones(2, 2) | {s}.sort().values | torch.as_tensor({s}) | {s}.to(torch.float32)
    {s}.long().float() | torch.where({s} > 1, {s}, {s}) | {s}.flip(0).relu_() | {s}.clone() | {s} * torch.tensor(0.5)
    {x}.to({s}) | {x}.to({s}.device) | {x}.to(str({s}.device)) | {x}.type_as({s}) | {s}.new_tensor({a})
    torch.zeros(2, 2, device={s}.device) | reloaded({x}, {s}.device) | torch.asarray({x}, device={s}.device)
    reloaded({s}) | pickle.loads(pickle.dumps({s})) | in_a_thread(lambda: {s} * 2) | gradient_of({s})
    in_a_thread(lambda: {x}.to(({s} + 1).device)) | in_a_hook({s}, lambda g: g) | compiled_move({x}, {s})
    in_a_hook({s}, lambda g: {x}.to((g * 2).device)) | compiled_product({s})
"""
ARRAYS = "{h}.numpy() | {x}.cpu().numpy() | np.asarray({h}) | np.array({x}.tolist(), 'float32')"
# A GPU's own random numbers may differ, so they are drawn and dropped. The host's must stay as they are.
ACTIONS = """
    {x}.add_(1) | {x}.mul_(0.5) | {x}[0] = 3 | {x}.copy_({x}.clone()) | {a}[1] += 1 | {x}.data.sub_(2) | train({g})
    net.load_state_dict(dict(weight={x}.clamp(-1, 1)), strict=False) | net.to(device) | facts.append({x}.is_cuda)
    facts.append({x}.device == {x}.device) | facts.append(({x} * 2).type()) | torch.randn_like({x})
    torch.nn.functional.dropout({x}) | torch.cuda.manual_seed_all(7) | torch.rand(3, device={x}.device)
    in_a_thread(lambda: {x}.clone().uniform_()) | facts.append(torch.randperm(5).tolist())
"""
# {w} is float64 on the first GPU, and {v} on the host. Their values would not survive in float32.
WIDE_ON_THE_GPU = """
    {v}.cuda() | {g}.double() / 3 | {x}.to(device, torch.float64) + 1e9 | {w} + {g} | {w} - {w}.min() | {w}.t()
    {w}[:] | torch.as_tensor({v}.numpy(), device=device) | torch.tensor({v}.tolist(), dtype=float, device=0)
    {g}.cumsum(0, dtype=torch.float64) | reloaded({w}) | reloaded({v}, device) | copy.deepcopy({w}) | {x}.type_as({w})
    pickle.loads(pickle.dumps({w})) | torch.where({g} > 1, {w}, 0.1) | {w}.new_full((2, 2), 0.1) | gradient_of({w})
    in_a_thread(lambda: {w} / 3) | in_a_hook({w}, lambda g: g + 0.1) | torch.fft.ifft(torch.fft.fft({w})).real
    {w}.cuda(1).to({w}.device) | {w}.to({w}) | compiled_product({w})
"""
WIDE_ON_THE_HOST = (
    "{w}.cpu() | {x}.to('cpu', torch.float64) | reloaded({w}, 'cpu') | {v}.t() | {w}.to({v}) | {v}.double()"
)
FROM_FLOAT64 = """
    ({w} - {w}.max()).clamp(-9).float() | ({w} > {w}.mean()).float() | {g} * ({w} % 3)[0, 0] | wide_gradient_of({g})
    ({v} % 5).to(device, torch.float32) | torch.ones_like({w}, dtype=torch.float32)
"""
WIDE_ACTIONS = """
    {w}.add_({g}.clone()) | {w}[0] = {g}[1] | {g}[1] = {w}[0] % 7 | {g}.sub_({w} % 2) | {v}.copy_({w}) | {w}.copy_({v})
    {v}.add_(0.1) | {w}.data.add_(1e-3) | torch.rand_like({w}) | facts.append(({w} * {g}).type()) | {v}[0] = {g}[0]
"""
IN_A_REGION = "{s} @ {s} | {s}.half().sum() | {s}.half().clamp(-9, 9).exp() | {s}.half() + {s} | {s}.half().softmax(0)"


class Program:
    def __init__(self, seed):
        self.seed, self.random = seed, random.Random(seed)
        self.names = {"g": ["g0"], "k": ["k0"], "h": ["h0"], "a": ["a0"], "w": ["w0"], "v": ["v0"]}

    def source(self):
        lines = [f"SEED = {self.seed}", PRELUDE, *self.statements(6)]
        if self.seed % 2:
            lines += [f"for step in range({300 if self.seed % 16 == 1 else 20}):", "    train(g0)"]
            lines += [f"    {line}" for line in self.statements(8)]
        return "\n".join([*lines, *self.statements(12)])

    def statements(self, count):
        return [self.statement() for _ in range(count)]

    def statement(self):
        side = self.random.choice("ggkhh")
        places = [("g", ON_THE_FIRST_GPU), ("k", ON_THE_SECOND_GPU), ("h", ON_THE_HOST), (side, ON_ONE_SIDE)]
        choices = [*places, ("a", ARRAYS), (None, ACTIONS), (None, IN_A_REGION)]
        choices += [("w", WIDE_ON_THE_GPU), ("v", WIDE_ON_THE_HOST), ("g", FROM_FLOAT64), (None, WIDE_ACTIONS)]
        kind, templates = self.random.choices(choices, [3, 1, 3, 7, 1, 8, 1, 3, 1, 1, 2])[0]
        template = self.random.choice(templates.strip().replace("\n", "|").split("|")).strip()
        code = template.replace("{s}", f"{{{side}}}").format_map(self)
        if templates is IN_A_REGION:
            return f"with torch.autocast('cuda'): facts.append(str(({code}).dtype))"
        if kind is None:
            return code
        self.names[kind].append(name := f"{kind}{len(self.names[kind])}")
        return f"{name} = {code}"

    def __getitem__(self, kind):
        names = self.names[self.random.choice("ggkhh") if kind == "x" else kind]
        return self.random.choice(names[-3:] if self.random.random() < 0.7 else names)


def outcome(seed):
    program, variables = Program(seed), {}
    exec(compile(program.source(), f"<program {seed}>", "exec"), variables)
    names = [name for names in program.names.values() for name in names]
    facts = [*variables["facts"], *(str(variables[name].device) for name in names if name[0] != "a")]
    values = {name: variables[name].tolist() for name in names}
    return {"values": {**values, "weight": variables["net"].weight.tolist()}, "facts": facts}


if __name__ == "__main__":
    print(json.dumps([outcome(seed) for seed in range(*map(int, sys.argv[1:]))]))
