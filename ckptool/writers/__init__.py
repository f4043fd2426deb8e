"""The formats that `export` writes. Another is a subclass of `Writer`, and a line in `registry`."""
