"""The simulated Mac: what it lacks, how it fails, and the system around it."""
