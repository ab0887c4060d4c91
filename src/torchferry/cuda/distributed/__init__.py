"""Several GPUs on one device: process groups without nccl, DataParallel and SyncBatchNorm."""
