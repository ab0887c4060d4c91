"""Writing files atomically, and explaining why one cannot be read or written."""
