"""The containers: torch's zip and its older format, safetensors, and models split over several files."""
