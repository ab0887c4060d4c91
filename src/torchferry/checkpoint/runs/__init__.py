"""`torchferry.Checkpoints`: a training run's folder of checkpoints, saved and resumed by one rank or many."""
