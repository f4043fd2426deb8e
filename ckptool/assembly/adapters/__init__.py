"""Merges a PEFT LoRA or DoRA adapter into the tensors of a base model.

Start at `merge.py`. It reads the adapter with `contents.py`, and has `layers.py` apply each of its layers to the
`AdaptedModel` of `model.py`. `base.py` works out the names and ties that PEFT knows from the model's classes.
`pieces.py` computes the merged values when they are read.
"""
