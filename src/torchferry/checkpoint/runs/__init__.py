"""`torchferry.Checkpoints`: a training run's folder of checkpoints, saved and resumed by one rank or many.

Start with `manager.py`. `resuming.py` reads a checkpoint, and `restoring.py` loads it into the live objects.
"""
