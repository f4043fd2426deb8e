"""Finds the quantization settings in the files beside a checkpoint, and checks them against a scheme's allow-list."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, TypeAlias, TypeVar

import msgspec
from msgspec import Meta, Struct

from ckptool.assembly.catalog import Catalog
from ckptool.assembly.side_files import SideFile, read_side_file
from ckptool.conventions import CONFIG_NAME, METHOD_OF_QUANTIZER_FILE, list_sections
from ckptool.errors import CkptoolError, CorruptError, UnsupportedError
from ckptool.storage.files import File
from ckptool.tensors.dtypes import FLOAT8

AllowList: TypeAlias = Mapping[str, "AllowList | tuple[str, ...] | None"]
"""The keys that may be set. Each has the allow-list of its section, or its allowed values, or None for any value.

The key `*` stands for the names that a writer chooses, such as those of layers.
"""

_SettingsT = TypeVar("_SettingsT", bound=Struct)
PositiveInt = Annotated[int, Meta(ge=1)]


class QuantizationConfig(Struct, kw_only=True):
    """The settings that a library saved beside the weights that it quantized."""

    method: str | None = None
    """The `quant_method` of transformers, or `mlx` or `gguf`. It is None if no file names one."""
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

    def parse(self, settings_type: type[_SettingsT]) -> _SettingsT:
        """Return the settings that `settings_type` has fields for, or refuse those that it cannot hold."""
        if settings_type not in self._parsed:
            try:
                self._parsed[settings_type] = msgspec.convert(self.settings, settings_type)
            except msgspec.ValidationError as error:
                cause = f"its {self.method} settings are not understood ({error})"
                raise UnsupportedError(cause, path=next(iter(self.settings_of_file), None)) from error
        parsed: _SettingsT = self._parsed[settings_type]
        return parsed

    def find_unknown(self, scheme: str, allowed: AllowList) -> UnsupportedError | None:
        """Return an error that names a setting which the scheme does not allow, and its file, if there is one."""
        if scheme not in self._unknown:
            self._unknown[scheme] = self._check_files({**_GENERAL_SETTINGS, **allowed})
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
    if tables[0].format in ("onnx", "tflite"):
        return QuantizationConfig()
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


def find_unknown_setting(section: dict[str, Any], allowed: AllowList, prefix: str = "") -> str | None:
    """Return the first key that is set and not allowed, in quotes, and with its value if only that is at fault."""
    for key, value in section.items():
        if value is None or value is False or value in ("", [], {}):
            continue
        if key not in allowed and "*" not in allowed:
            return f'"{prefix}{key}"'
        rule = allowed[key] if key in allowed else allowed["*"]
        if isinstance(rule, tuple) and str(value).lower() not in rule:
            return f'"{prefix}{key}": {msgspec.json.encode(value).decode():.60}'
        if isinstance(rule, Mapping):
            for inner in value if isinstance(value, list) else [value]:
                if not isinstance(inner, dict):
                    return f'"{prefix}{key}"'
                if setting := find_unknown_setting(inner, rule, f"{prefix}{key}."):
                    return setting
    return None


# The allow-list of each method: the settings that its scheme implements, and those that cannot change a weight.
#
# Any other key that is set refuses the weights, since it may rotate, permute or rescale them. The keys are those of
# each library's config class, in its past versions too. A scheme checks the values of the keys that it reads.


def _allow(keys: str) -> AllowList:
    """Return an allow-list in which each word of `keys` may have any value."""
    return dict.fromkeys(keys.split())


_GENERAL_SETTINGS = _allow("""
    quant_method dequantize packed_modules_mapping
    modules_to_not_convert modules_to_convert ignored_layers ignore exclude_modules
    kv_cache_scheme kv_cache_quant_algo kv_cache_dtype
""")
"""Every method may say how it is loaded, which layers it leaves alone, and how the KV cache is quantized."""

_CALIBRATION = _allow("""
    damp_percent damp_auto_increment static_groups true_sequential act_group_aware mse hessian gptaq foem fallback
    failsafe smooth smoother preprocessors v2 v2_alpha hyb_act
""")
"""How the codes were chosen, for the model or for one layer."""
_ACTIVATIONS = _allow("act_bits act_group_size act_sym act_data_type act_dynamic")
_INTEGER_TYPES = ("int", "int_sym", "int_asym", "rtn_int", "rtn_int_sym", "opt_rtn_int_sym")
_LAYER: AllowList = {**_CALIBRATION, **_ACTIVATIONS, **_allow("bits group_size sym desc_act data_type scale_dtype")}
"""The settings of one layer. One that is left unquantized has a `data_type` of floats."""

_TRANSFORMERS_GPTQ = _allow("""
    tokenizer dataset batch_size pad_token_id model_seqlen max_input_length cache_block_outputs backend
    block_name_to_quantize module_name_preceding_first_block modules_in_block_to_quantize
    use_cuda_fp16 use_exllama disable_exllama disable_exllamav2 exllama_config exllama_version
""")
_GPTQMODEL = {
    **_CALIBRATION,
    **_allow("""
        bits group_size sym desc_act method meta lm_head pack_dtype pack_impl activation
        model_name_or_path model_file_base_name device offload_to_disk offload_to_disk_path
    """),
}
_AUTO_ROUND = {
    **_ACTIVATIONS,
    **_allow("""
        autoround_version provider packing_format scale_dtype quant_block_list to_quant_block_names supported_types
        block_name_to_quantize dataset amp batch_size train_bs iters lr minmax_lr nsamples n_samples seqlen seed
        gradient_accumulate_steps low_gpu_mem_usage enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input
        use_quant_input enable_alg_ext enable_torch_compile disable_opt_rtn nblocks n_blocks sampler
        static_kv_dtype static_kv_granularity static_attention_dtype static_attention_granularity
    """),
}
AUTO_ROUND_METHODS = ("auto-round", "auto_round", "intel/auto-round")
AUTO_ROUND_FLOAT_SETTINGS: AllowList = {
    **_AUTO_ROUND,
    **_allow("bits group_size sym data_type backend activation_scheme weight_block_size"),
    "fmt": ("e4m3", "e5m2"),
    "extra_config": {"*": _LAYER},
}

INTEGER_SETTINGS: AllowList = {
    **_TRANSFORMERS_GPTQ,
    **_GPTQMODEL,
    **_AUTO_ROUND,
    **_allow("format checkpoint_format is_marlin_format"),
    **_allow("version zero_point w_bit q_group_size do_fuse fuse_max_seq_len modules_to_fuse"),
    "data_type": _INTEGER_TYPES,
    "dynamic": {"*": _LAYER},
    "extra_config": {"*": _LAYER},
}
"""GPTQ and AWQ share a list, since transformers, GPTQModel and AutoRound each write both from one class."""

_FP8_FORMATS = ("fp8", "e4m3", "e5m2", "e4m3fn", "e4m3fnuz", "e5m2fnuz", *FLOAT8)
_FP8_SCALES: AllowList = {
    "fmt": _FP8_FORMATS,
    "format": _FP8_FORMATS,
    "weight_scale_method": ("tensor", "row", "block"),
    "weight_scale_semantics": ("inverse",),
}
FP8_SETTINGS: AllowList = {
    **_GPTQMODEL,
    **_AUTO_ROUND,
    **_FP8_SCALES,
    **_allow("""
        weight_block_size activation_scheme activation_scale_ub act_per_tensor weight_per_tensor data_type
        is_checkpoint_fp8_serialized
    """),
    "checkpoint_format": _FP8_FORMATS,
    "scale_fmt": ("float", "float32", "fp32", "ue8m0"),
    "expert_dtype": ("fp8", "fp4", "mxfp4"),
    "store_dtype": ("fp8", "fp4", "mxfp4"),
    "mxfp4_block_size": ("32",),
    # NVIDIA's copies of an FP8 model have NVFP4 experts. Their parts fit no FP8 weight, so they are refused alone.
    **_allow("quant_algo moe_quant_algo config_groups quantized_layers producer"),
    "dynamic": {"*": {**_LAYER, **_FP8_SCALES}},
    "extra_config": {"*": _LAYER},
}

_COMFYUI_LAYER = _allow("full_precision_matrix_mult orig_dtype orig_shape num_experts per_row convrot_groupsize")
"""The size of a rotation means nothing without `convrot`."""
COMFYUI_SETTINGS: AllowList = {
    **_COMFYUI_LAYER,
    "format": (*_FP8_FORMATS, "fp8_per_channel_per_token", "int8_tensorwise", "int8_rowwise", "mxfp8", "nvfp4"),
    "group_size": ("16", "32"),
    "params": _allow("convrot_groupsize"),
}
"""The settings of one layer. ModelOpt gives the name of its algorithm as the format."""

TORCHAO_SETTINGS = _allow("quant_type quant_type_kwargs include_input_output_embeddings untie_embedding_weights")
"""These say only how the weights were made. Each weight has its own class and attributes."""
TORCHAO_ATTRIBUTES = _allow("""
    block_size dtype reduce_range act_quant_kwargs mm_config kernel_preference hp_value_lb hp_value_ub
    quant_min quant_max zero_point_domain _layout input_quant_func quant_kwargs _is_param _is_hf_initialized
""")

BITSANDBYTES_SETTINGS: AllowList = _allow("""
    load_in_4bit load_in_8bit _load_in_4bit _load_in_8bit
    llm_int8_threshold llm_int8_skip_modules llm_int8_enable_fp32_cpu_offload llm_int8_has_fp16_weight
    bnb_4bit_quant_type bnb_4bit_use_double_quant bnb_4bit_compute_dtype bnb_4bit_quant_storage
""")

_COMPRESSED_WEIGHTS = _allow("""
    num_bits type symmetric strategy group_size block_structure actorder dynamic scale_dtype zp_dtype
    observer observer_kwargs
""")
_COMPRESSED_GROUP: AllowList = {
    **_allow("targets format input_activations output_activations"),
    "weights": _COMPRESSED_WEIGHTS,
}
_TRANSFORM: AllowList = {
    **_allow("type randomize requires_grad head_dim block_size precision"),
    "apply": _allow("targets location inverse ignore"),
}
COMPRESSED_TENSORS_SETTINGS: AllowList = {
    **_allow("""
        format version quantization_status global_compression_ratio run_compressed use_optimized_inference
        provider attention_input_activations fp8_dtype_flavor
    """),
    "config_groups": {"*": _COMPRESSED_GROUP},
    "transform_config": {"config_groups": {"*": _TRANSFORM}},
    "sparsity_config": _allow("format targets ignore global_sparsity sparsity_structure registry_requires_subclass"),
}

_MODELOPT_LAYER = _allow("quant_algo group_size pre_quant_scale")
MODELOPT_SETTINGS: AllowList = {
    **_MODELOPT_LAYER,
    **_allow("""
        producer quant_library quant_type kv_cache_quantized_layers kv_cache_schema_version
        kv_cache_deployment_supported
    """),
    "quantized_layers": {"*": _MODELOPT_LAYER},
    "config_groups": {"*": {**_COMPRESSED_GROUP, **_MODELOPT_LAYER}},
}

_MLX_LAYER = _allow("bits group_size mode global_scale")
MLX_SETTINGS: AllowList = {**_MLX_LAYER, **_allow("skip_vision skip_vision_non_divisible"), "*": _MLX_LAYER}
