"""Does arithmetic on one block of values, and merges the results of blocks. It does no I/O."""
