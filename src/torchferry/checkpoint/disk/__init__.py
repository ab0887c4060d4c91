"""Moving bytes between memory and files quickly, with their checksums."""
