"""`accelerate launch --num_processes N` starts N ranks, as it does by itself on a machine with several GPUs."""

from __future__ import annotations

import os
import sys
from typing import Any

from torchferry._patch.interceptor import Function
from torchferry._patch.ledger import Patches
from torchferry.cuda.integrations import hooks
from torchferry.cuda.target import Target


def install(patches: Patches, target: Target) -> None:
    def make(original: Function) -> Function:
        def prepare(args: Any) -> tuple[list[str], dict[str, str]]:
            command, environment = original(args)
            if not _wants_ranks(args):
                return command, environment
            target.log.record(hooks.LIBRARY_OPTION, "accelerate launch", f"started {args.num_processes} ranks")
            program = ["--no_python", *command] if args.no_python else command[1:]
            return [*_torchrun(args), *program], environment

        return prepare

    hooks.wrap(patches, "accelerate.utils.launch:prepare_simple_launcher_cmd_env", make)


def _wants_ranks(args: Any) -> bool:
    """Return whether to start several local ranks. If there is a configuration file, that decides instead."""
    default_file = getattr(sys.modules.get("accelerate.commands.config"), "default_config_file", "")
    is_configured = args.config_file is not None or os.path.isfile(default_file)
    is_local = args.num_machines == 1 and not getattr(args, "mpirun_hostfile", None)
    return (args.num_processes or 1) > 1 and is_local and not (is_configured or args.cpu)


def _torchrun(args: Any) -> list[str]:
    port = [f"--master_port={args.main_process_port}"] if args.main_process_port else []
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc_per_node={args.num_processes}", *port]
