"""Finds the quantization settings in the files beside a checkpoint, and checks them against a scheme's allow-list."""

from __future__ import annotations

from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from ckptool.assembly.catalog import Catalog
from ckptool.assembly.quantized.known_settings import GENERAL_SETTINGS, AllowList, find_unknown_setting
from ckptool.assembly.side_files import SideFile, read_side_file
from ckptool.conventions import CONFIG_NAME, METHOD_OF_QUANTIZER_FILE, list_sections
from ckptool.errors import CkptoolError, CorruptError, UnsupportedError
from ckptool.storage.files import File

_Settings = TypeVar("_Settings", bound=Struct)
PositiveInt = Annotated[int, Meta(ge=1)]


class QuantizationConfig(Struct, kw_only=True):
    """The settings that a library saved beside the weights that it quantized."""

    method: str | None = None
    """The `quant_method` of transformers, or `mlx`, `gguf` or `onnx`. It is None if no file names one."""
    settings_of_file: dict[str, dict[str, Any]] = {}
    settings: dict[str, Any] = {}
    """The settings of all those files together."""
    model_type: object = None
    metadata: dict[str, Any] = {}
    """What the headers of safetensors files hold beside the tensors."""
    files: list[File] = []
    """The files that were looked for, whether they exist or not."""
    error: CkptoolError | None = None
    """Why one of them cannot be read."""
    _parsed: dict[type, Any] = {}
    _unknown: dict[str, UnsupportedError | None] = {}

    def parse(self, settings_type: type[_Settings]) -> _Settings:
        """Return the settings that `settings_type` has fields for, or refuse those that it cannot hold."""
        if settings_type not in self._parsed:
            try:
                self._parsed[settings_type] = msgspec.convert(self.settings, settings_type)
            except msgspec.ValidationError as error:
                cause = f"its {self.method} settings are not understood ({error})"
                raise UnsupportedError(cause, path=next(iter(self.settings_of_file), None)) from error
        parsed: _Settings = self._parsed[settings_type]
        return parsed

    def find_unknown(self, scheme: str, allowed: AllowList) -> UnsupportedError | None:
        """Return an error that names a setting which the scheme does not allow, and its file, if there is one."""
        if scheme not in self._unknown:
            self._unknown[scheme] = self._check_files({**GENERAL_SETTINGS, **allowed})
        return self._unknown[scheme]

    def _check_files(self, allowed: AllowList) -> UnsupportedError | None:
        for path, settings in self.settings_of_file.items():
            if setting := find_unknown_setting(settings, allowed):
                cause = f"the quantization setting {setting} is not supported, and may change what the codes mean"
                return UnsupportedError(
                    cause, path=path, hint="If you know that it does not, remove it from this file."
                )
        return None


def read_config(catalog: Catalog) -> QuantizationConfig:
    """Return the settings in `config.json`, with what the quantizing library's own file adds to them."""
    tables = catalog.tables
    # These formats describe their own weights. A config.json beside one is that of the model that it was made from.
    if tables[0].format == "gguf":
        return QuantizationConfig(method="gguf")
    if tables[0].format == "onnx":
        return QuantizationConfig(method=tables[0].quantization)
    config = QuantizationConfig()
    for table in tables:
        if table.format == "safetensors":
            config.metadata |= table.read_metadata()
    model = _read_file(catalog, CONFIG_NAME, config)
    config.model_type = model.content.get("model_type")
    config.method, settings = _find_settings(model.content, catalog)
    _add_settings(config, model.path, settings)
    for file_name, file_method in METHOD_OF_QUANTIZER_FILE.items():
        if config.method in (None, file_method) and (own := _read_file(catalog, file_name, config)).content:
            _add_settings(config, own.path, own.content)
            config.method = str(config.settings.get("quant_method") or file_method).lower()
    return config


def _read_file(catalog: Catalog, name: str, config: QuantizationConfig) -> SideFile:
    """Return a side file, and note it in `config`. A damaged one is empty, since it may cost only quantized weights."""
    side_file = read_side_file(catalog, name, tolerated=(CorruptError, UnsupportedError))
    config.error = config.error or side_file.error
    config.files += side_file.files
    return side_file


def _add_settings(config: QuantizationConfig, path: str, settings: dict[str, Any]) -> None:
    """Add the settings of one more file. Those of an earlier file prevail."""
    if isinstance(nested := settings.get("quantization"), dict):  # ModelOpt nests most of its settings.
        settings = {key: value for key, value in settings.items() if key != "quantization"} | nested
    if settings:
        config.settings_of_file[path] = settings
        config.settings = settings | config.settings


def _find_settings(model: dict[str, Any], catalog: Catalog) -> tuple[str | None, dict[str, Any]]:
    """Return the method and the settings in the content of a `config.json`."""
    # MLX may keep the `quantization_config` of the model that it converted, so its own key comes first.
    mlx_settings = model.get("quantization")
    if isinstance(mlx_settings, dict) and "bits" in mlx_settings:
        # Under the name of a layer, `true` only says that it has the model's settings.
        usual_layers = {
            key for key, value in mlx_settings.items() if value is True and ("." in key or f"{key}.weight" in catalog)
        }
        return "mlx", {key: value for key, value in mlx_settings.items() if key not in usual_layers}
    places = [model.get("quantization_config"), model.get("compression_config")]
    places += [section.get("quantization_config") for section in list_sections(model)]
    for settings in places:
        if not isinstance(settings, dict) or not settings:
            continue
        if settings.get("quant_method"):
            return str(settings["quant_method"]).lower(), settings
        if "quant_algo" in settings or "producer" in settings:
            return "modelopt", settings
        if "load_in_8bit" in settings:
            return "bitsandbytes", settings
        return None, settings
    return None, {}
