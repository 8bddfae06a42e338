"""The table of few-shot methods, and the parts that they are made of.

A new method is an entry of `METHODS` in `method.py`, and a name in the help of `cli/evaluate.py`.
"""
