"""A sound file of a format that ckptool does not read is named, and never called damaged."""

import pytest

import ckptool

OPENVINO = b'<?xml version="1.0"?>\n<net name="Model0" version="11">\n</net>'
FILES = [
    ("model.xml", OPENVINO, "OpenVINO"),
    ("download", b"LITERTLM" + bytes(40), "LiteRT-LM"),
    ("model.pte", b"\x38\0\0\0ET12eh00" + bytes(40), "ExecuTorch"),
    ("model.mlmodel", b"\x08\x04\x12\x03\x0a\x01x\xa2\x1f\0", "Core ML"),
    ("model.engine", b"ftrt\0\0\0\0" + bytes(40), "TensorRT"),
    ("input_0.pb", b"\x08\x02\x10\x01\x42\x01x", "protobuf message"),
    ("ggml-base.bin", b"lmgg\x98\xca\0\0" + bytes(40), "GGML"),
    ("net-0000.params", b"\x12\x01" + bytes(40), "MXNet"),
    ("net.caffemodel", b"\x0a\x07AlexNet", "Caffe"),
    ("model.7z", b"7z\xbc\xaf\x27\x1c\0\x04" + bytes(40), "7z archive.*Unpack"),
    ("model.rar", b"Rar!\x1a\x07\x01\0" + bytes(40), "rar archive.*Unpack"),
    ("model.joblib", b"\x04\x22\x4d\x18" + bytes(40), "lz4"),
    ("cascade.xml", b'<?xml version="1.0"?>\n<opencv_storage/>', "text file"),
    ("notes.txt", b"hi\n", "text file"),
]


@pytest.mark.parametrize(("name", "content", "message"), FILES, ids=[name for name, _, _ in FILES])
def test_a_foreign_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ckptool.UnsupportedError, match=message):
        ckptool.open(tmp_path / name)


def test_the_bare_weights_of_openvino_and_their_folder_are_named(tmp_path):
    (tmp_path / "openvino_model.xml").write_bytes(OPENVINO)
    (tmp_path / "openvino_model.bin").write_bytes(bytes(range(256)))
    for path in (tmp_path / "openvino_model.bin", tmp_path):
        with pytest.raises(ckptool.UnsupportedError, match="OpenVINO"):
            ckptool.open(path)


def test_a_core_ml_package_is_named(tmp_path):
    (tmp_path / "m.mlpackage/Data").mkdir(parents=True)
    for path in (tmp_path / "m.mlpackage", tmp_path):
        with pytest.raises(ckptool.UnsupportedError, match="Core ML"):
            ckptool.open(path)


@pytest.mark.parametrize("name", ["model.tflite", "model.safetensors"])
def test_an_error_page_is_a_failed_download_under_a_models_name(tmp_path, name):
    (tmp_path / name).write_bytes(b'<?xml version="1.0"?>\n<Error><Code>AccessDenied</Code></Error>')
    with pytest.raises(ckptool.CorruptError, match="web page"):
        ckptool.open(tmp_path / name)
