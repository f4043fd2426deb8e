"""Merges a LoRA, or an adapter like one, into the tensors of a base model.

Start at `merge.py`. Each dialect makes updates and adds them to the `AdaptedModel` of `model.py`, and `pieces.py`
computes the merged values when they are read.

- PEFT's: `contents.py` reads it, with `patterns.py`, and `layers.py` applies its layers. `base.py` works out the names
  and ties that PEFT knows from the model's classes.
- The others: `assembly/dialects.py` has the endings of their names, `namings.py` finds their modules in the base,
  and `modules.py` applies them, with `products.py` for LyCORIS.
"""
