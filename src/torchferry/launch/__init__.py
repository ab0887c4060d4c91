"""Composing the redirection, the fixes and the simulator, and starting programs under them."""
