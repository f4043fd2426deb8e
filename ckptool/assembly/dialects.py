"""What the end of a tensor's name says of its part in an adapter, in each library's spelling."""

from ckptool.patterns import compile_lazily

KIND_OF_PART = {"hada_w1_a": "LoHa", "lokr_w1": "LoKr", "lokr_w1_a": "LoKr", "down": "LoRA", "lora_a": "LoRA"}
"""The parts that show what kind of update a module has."""
_SPELLINGS_OF_PART = {
    # kohya and ComfyUI, then PEFT and today's diffusers, then earlier releases of diffusers.
    "down": r"lora_down\.weight|lora_A(\.default)?\.weight|lora(_linear_layer)?\.down\.weight",
    "up": r"lora_up\.weight|lora_B(\.default)?\.weight|lora(_linear_layer)?\.up\.weight",
    "up_bias": r"lora_up\.bias|lora_B(\.default)?\.bias",
    "mid": r"lora_mid\.weight",
    "alpha": r"alpha",
    "magnitudes": r"lora_magnitude_vector(\.default)?(\.weight)?|m",
    "dora_scale": r"dora_scale",
    "diff": r"diff|w_norm",
    "diff_b": r"diff_b|b_norm",
    # mlx-lm's factors are transposed.
    "lora_a": r"lora_a",
    "lora_b": r"lora_b",
    **{part: part for part in ("hada_w1_a", "hada_w1_b", "hada_t1", "hada_w2_a", "hada_w2_b", "hada_t2")},
    **{part: part for part in ("lokr_w1", "lokr_w1_a", "lokr_w1_b", "lokr_w2", "lokr_w2_a", "lokr_w2_b", "lokr_t2")},
}
_ENDING = compile_lazily(
    r"\.(?:{})\Z".format("|".join(f"(?P<{part}>{spellings})" for part, spellings in _SPELLINGS_OF_PART.items()))
)
_PROCESSOR_FACTOR = compile_lazily(r"(?:\.processor)?\.to_(q|k|v|out)_lora\.(down|up)\.weight\Z")
"""diffusers once kept the factors of an attention's four layers in its processor."""


def split_name(name: str) -> tuple[str, str] | None:
    """Return the module and the part that a tensor's name gives, or None if no dialect has such an ending.

    `alpha`, `diff` and `m` are common words, so they alone do not show that a checkpoint is an adapter.
    """
    if match := _ENDING.search(name):
        return name[: match.start()], str(match.lastgroup)
    if match := _PROCESSOR_FACTOR.search(name):
        attention = name[: match.start()]
        if attention.endswith(".self_attn"):  # A text encoder's.
            return f"{attention}.{match[1]}_proj", match[2]
        return f"{attention}.to_{match[1]}{'.0' if match[1] == 'out' else ''}", match[2]
    return None
