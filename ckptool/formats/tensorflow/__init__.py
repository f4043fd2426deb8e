"""Reads TensorFlow's checkpoints: V1, which is TensorSlice files, and V2, which is a TensorBundle."""
