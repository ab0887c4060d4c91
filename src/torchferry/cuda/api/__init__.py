"""`torch.cuda` and the functions beside it, answered by the real device.

`name_table.py` says what becomes of each name, `answers.py` computes the answers, and `namespace.py` puts them in.
"""
