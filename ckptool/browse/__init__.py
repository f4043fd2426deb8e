"""The full-screen view of `ckptool browse`. It is the only user of textual.

`app.py` holds the screens together. `tree_screen.py` is the first screen, and `grid_screen.py` shows a tensor's
values. Whatever reads a checkpoint runs through `background.py`.
"""
