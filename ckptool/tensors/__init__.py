"""Defines dtypes, names, selections and the arithmetic of boxes. It does no I/O."""
