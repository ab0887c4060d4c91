"""What each of the program's processes does under `torchferry check`, beyond the repairs of `run`."""
