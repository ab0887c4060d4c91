"""Run every benchmark, each in a process of its own. Fails if a target is missed."""

import subprocess
import sys
from pathlib import Path

NAMES = """runner sizes attention mamba linear_loss graphs simulator simulator_cuda estimate published_peaks scaler
    checkpoints runs fidelity fidelity_cuda"""

failed = False
for name in NAMES.split():
    print(f"\n{name}", flush=True)
    failed |= subprocess.run([sys.executable, Path(__file__).with_name(f"{name}.py")]).returncode != 0
sys.exit(failed)
