"""Deciding which imports get a stand-in, and building the modules that they get."""
