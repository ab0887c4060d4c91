"""Resuming a data loader at the same sample, with the same random draws.

torchdata's `StatefulDataLoader` keeps the position, and the state of data sets and samplers that have a `state_dict`.
`order.py` adds samplers that have none, and `workers.py` the workers' generators. Start with `resumable.py`.
"""
