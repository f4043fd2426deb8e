"""Plants faults in the models that `fixtures/writers/architectures.py` records.

`python -m tests.support.misfits PATH` prints the false alarms among the models in such a file, and the share of each
fault that is found. A third of the types, chosen by a hash, is counted apart: tune no rule on those.
"""

import gzip
import json
import random
import re
import sys
import zlib
from collections import Counter

from ckptool.jobs.fit import find_misfits

LAYER = re.compile(r"(.*?(?:layers?|h|blocks?)\.)(\d+)\.")
HEAD = re.compile(r"(language_model\.)?(lm_head|cls|classifier|score|qa_outputs)\.")
WIDTH_KEYS = ("hidden_size", "d_model", "n_embd", "dim")


def read_models(path):
    with gzip.open(path) as file:
        models = [json.loads(line) for line in file]
    for model in models:
        model["shapes"] = {name: tuple(shape) for name, shape in model["shapes"].items()}
    return models


def change(config, keys, function):
    """Return the config with `function` applied to the numbers under `keys`, in every section."""
    changed = {key: change(value, keys, function) for key, value in config.items() if isinstance(value, dict)}
    return config | changed | {key: function(config[key]) for key in keys if type(config.get(key)) is int}


def plant_faults(model):
    """Yield each fault that the model can have, as its name with the faulty shapes and config."""
    shapes, config = model["shapes"], model["config"]
    needed = [name for name in shapes if not any(re.search(pattern, name) for pattern in model["optional"])]
    needed = [name for name in needed if name.endswith((".weight", ".bias"))]

    def without(names):
        return {name: shape for name, shape in shapes.items() if name not in names}

    for prefix in ("module.", "_orig_mod.", "llm."):
        yield f"prefix {prefix}", {prefix + name: shape for name, shape in shapes.items()}, config
    wrapped = {re.sub(r"(q_proj|query)\.", r"\1.base_layer.", name): shape for name, shape in shapes.items()}
    yield "peft", {f"base_model.model.{name}": shape for name, shape in wrapped.items()}, config
    yield "placeholders", dict.fromkeys(shapes, (0,)), config

    lengths = {length for shape in shapes.values() for length in shape}
    for fault, keys in (("vocabulary", ["vocab_size"]), ("width", WIDTH_KEYS)):
        changed = change(config, keys, lambda size: size + 40 if size in lengths else size)
        if changed != config:
            yield fault, shapes, changed

    heads = {name for name in needed if HEAD.match(name)}
    if heads:
        yield "head", without(heads), config

    layers = {name: match for name in needed if (match := LAYER.match(name))}
    counts = Counter((match[1], name[match.end() :]) for name, match in layers.items())
    if common := [name for name, match in layers.items() if counts[match[1], name[match.end() :]] > 1]:
        yield "one tensor", without({random.Random(0).choice(common)}), config
    if len(needed) >= 4:
        order = list(shapes)
        quarter = len(order) // 4
        yield "first shard", without(set(order[:quarter])), config
        yield "last shard", without(set(order[-quarter:])), config


def is_set_aside(model):
    return zlib.crc32(model["config"].get("model_type", "").encode()) % 3 == 0


def report(models):
    alarms = [(model, found) for model in models if (found := find_misfits(model["shapes"], model["config"]))]
    types = {model["config"].get("model_type") for model in models}
    print(f"{len(models)} models of {len(types)} types, {len(alarms)} false alarms")
    for model, found in alarms:
        print(f"  {model['config']['architectures'][0]}, {model['variant']}: {found[0].name}: {found[0].cause}")
    planted, caught = Counter(), Counter()
    for model in models:
        for fault, shapes, config in plant_faults(model):
            planted[fault] += 1
            caught[fault] += bool(find_misfits(shapes, config))
    for fault, count in planted.items():
        print(f"  {fault:24}{caught[fault]:5} of {count:5}{caught[fault] / count:6.0%}")


if __name__ == "__main__":
    all_models = read_models(sys.argv[1])
    for group in (False, True):
        print("Set aside:" if group else "Tuned on:", end=" ")
        report([model for model in all_models if is_set_aside(model) == group])
