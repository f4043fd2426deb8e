"""Finds values in protobuf messages that are too large to parse, as TensorFlow and ONNX write them."""
