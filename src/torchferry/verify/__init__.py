"""`doctor --verify`: a real Mac tries what the fixes and the simulator claim about it."""
