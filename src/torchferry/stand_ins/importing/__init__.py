"""Deciding which imports get a stand-in, and building the modules that they get.

Read `finder.py`, the import hook, first. It decides whether to step in, and `supplying.py` makes the modules.
"""
