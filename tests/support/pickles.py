"""Files in the layout of torch.save that a test makes up, with the standard pickler and without torch."""

import io
import pickle
import zipfile

import numpy as np


class Call:
    """Pickles as a call of `module.name`, which need not exist."""

    def __init__(self, function, *args):
        self.function, self.args = function, args


class Named(str):
    """Pickles as a global."""


class Stored:
    """Pickles as the persistent id of a storage of int8 values, or else of float32."""

    def __init__(self, values):
        self.values = np.asarray(values, np.int8 if getattr(values, "dtype", None) == np.int8 else "<f4")


def tensor(values, shape=None, offset=0):
    """A view in C order, of a storage of its own unless `values` is one."""
    stored = values if isinstance(values, Stored) else Stored(values)
    shape = stored.values.shape if shape is None else shape
    strides = tuple(int(np.prod(shape[axis + 1 :])) for axis in range(len(shape)))
    return Call("torch._utils._rebuild_tensor_v2", stored, offset, shape, strides, False, {})


def split_paddle_state(values):
    """The state dict as which Paddle saves a tensor `w` that is too large for one array."""
    slices = dict(zip(["w@@.0", "w@@.1"], np.array_split(values.ravel(), [5]), strict=True))
    split = {"w": {"OriginShape": values.shape, "slices": list(slices)}}
    return slices | {"StructuredToParameterName@@": {"w": "linear_0.w_0"}, "UnpackBigParamInfor@@": split}


class _Pickler(pickle._Pickler):
    def __init__(self, file, protocol):
        super().__init__(file, protocol)
        self.storages = []

    def persistent_id(self, value):
        if not isinstance(value, Stored):
            return None
        if value not in self.storages:
            self.storages.append(value)
        kind = Named("torch.CharStorage" if value.values.dtype == np.int8 else "torch.FloatStorage")
        return "storage", kind, str(self.storages.index(value)), "cpu", value.values.size

    def save(self, value, save_persistent_id=True):
        if isinstance(value, Named):
            self.write(b"c%s\n%s\n" % tuple(value.encode().rsplit(b".", 1)))
        elif isinstance(value, Call):
            self.save(Named(value.function))
            self.save(value.args)
            self.write(pickle.REDUCE)
        else:
            super().save(value, save_persistent_id)


def write_archive(path, pickled, storages=(), compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        archive.writestr("archive/data.pkl", pickled)
        for key, data in enumerate(storages):
            archive.writestr(f"archive/data/{key}", data)
    return str(path)


def save(path, value, protocol=2, **options):
    pickler = _Pickler(pickled := io.BytesIO(), protocol)
    pickler.dump(value)
    return write_archive(path, pickled.getvalue(), [stored.values.tobytes() for stored in pickler.storages], **options)


def dump(path, value, protocol=4):
    """Write a plain pickle."""
    with open(path, "wb") as file:
        _Pickler(file, protocol).dump(value)
    return str(path)
