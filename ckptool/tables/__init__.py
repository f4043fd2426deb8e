"""The data model: the table of a file, its entries, and the pieces in which their values are read."""
