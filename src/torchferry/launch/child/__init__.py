"""The launched side: each Python of the job boots torchferry, opens its session, and hands in its findings."""
