"""Turns each group of stored tensors that encodes one weight into that weight.

`step.py` lets a plain model pass. For another, `groups.py` finds the groups by their names, and `decoding.py` gives
each to its scheme from `registry.py`. A scheme has an allow-list in `config.py`, and describes the weight with
`codes.py` and the views of `assembly/views.py`, which compute only what is read.
"""
