"""Everything that changes another package. Read `session.py` first, then `interceptor.py`. The design holds to this:

- `session.py` owns all that is active in a process. Each `run`, `check`, `activate` and `fixes.apply` opens a *scope*,
  which names the *parts* that it needs: each fix, the redirect, the settings for child processes.
- Exactly what the open scopes need is installed, so they can close in any order. The newest activation's options
  apply, and strict mode lasts while any strict scope is open.
- Every change to another package goes through a `Patches` ledger (`ledger.py`), which undoes it.
- Each of torch's entry points has at most one wrapper. Patches add *handlers* to it, which run by stage: redirect,
  repair, retype, observe. A handler asks `callsite.caller()` whose code made the call.
- `Tensor.to` with its other spellings (`moves.py`) and the factories (`factories.py`) parse their arguments once, and
  their handlers edit the parsed call.
- A line that repeats a move which needs nothing skips the handlers from then on. So a handler must decide by the
  call's arguments and the tensor's device and type, or else set `is_varying`.
- A wrapped function or method compares equal to the original, so the tables in torch.compile, TorchScript and
  `__torch_function__` still find it.
- `torch.device` and `torch.Generator` keep their identity: `c_types.py` changes their slots.
"""
