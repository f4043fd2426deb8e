import numpy as np
import pytest

import ckptool
from tests.support.cases import CASES, Case
from tests.support.files import save


def roles_of(path):
    return {name: tensor.role for name, tensor in ckptool.open(path).items()}


@pytest.mark.parametrize("case", [case for case in CASES if "roles" in case.facts], ids=repr)
def test_roles_are_those_that_the_framework_gives(case):
    assert roles_of(case.path) == case.facts["roles"]


ROLES_BY_NAME = {
    "weight": """
        model.layers.0.mlp.up_proj.weight embeddings.mask_token pos_embed logit_scale mask_decoder.bias
        h.0.attn.c_attn.bias layers.0.quantizer.step scaler.weight loops.head.weight params/Dense_0/kernel
        conv.weight_v blk.0.attn_q.weight scaler.mean camera_optimizer.pose_adjustment
        dense/kernel/.ATTRIBUTES/VARIABLE_VALUE
    """,
    "buffer": """
        bn1.running_var bn1.num_batches_tracked embeddings.position_ids rotary_emb.inv_freq h.0.attn.masked_bias
        blocks.1.attn_mask batch_stats.BatchNorm_0.mean norm/moving_mean:0 rope_freqs.weight
        bn/moving_variance/.ATTRIBUTES/VARIABLE_VALUE mlp.gate.e_score_correction_bias layers.0.codebook.embed_avg
        mlp.gate.tid2eid mlp.tokens_per_expert fp8.amax_history_fwd
    """,
    "optimizer": """
        optimizer.state.0.exp_avg state.3.exp_avg_sq state.3.step opt.state.head.weight.step opt_state.0.mu.dense.bias
        dense/kernel/Adam_1 beta1_power optimizer/vars/0 last_optimizer_state.state.0.step
        dense/kernel/.OPTIMIZER_SLOT/optimizer/m/.ATTRIBUTES/VARIABLE_VALUE optimizer_2.state.0.sum
        opt/_iterations opt/_variables/2
    """,
    "trainer": """
        global_step step epoch best_val_loss state.best_metric train_state.step lr_scheduler.best rng_state
        callbacks.0.best_score save_counter/.ATTRIBUTES/VARIABLE_VALUE metrics/mean/vars/0 dataloader.position
        layers/dropout/seed_generator/vars/0 torch_rng state.rng.cpu rng_tracker_states.model-parallel-rng sampler.epoch
        generator_state
    """,
}


def test_roles_by_name(tmp_path):
    expected = {name: role for role, names in ROLES_BY_NAME.items() for name in names.split()}
    path = save(tmp_path / "m.safetensors", dict.fromkeys(expected, np.float32(1)))
    assert roles_of(path) == expected


def test_some_roles_depend_on_the_shape(tmp_path):
    arrays = {"h.0.attn.bias": np.ones((1, 1, 4, 4)), "h.1.attn.bias": np.ones(4), "score": np.ones(4), "a\nb": 1.0}
    path = save(tmp_path / "m.safetensors", arrays)
    assert roles_of(path) == {"h.0.attn.bias": "buffer", "h.1.attn.bias": "weight", "score": "weight", "a\nb": "weight"}


@pytest.mark.parametrize("count", [2, 3, 4])
def test_the_last_two_variables_of_a_keras_normalization_are_buffers(tmp_path, count):
    path = save(tmp_path / "m.safetensors", {f"layers/batch_normalization_1/vars/{n}": [1.0] for n in range(count)})
    assert list(roles_of(path).values()) == ["weight"] * (count - 2) + ["buffer"] * 2


def test_an_optimizer_is_known_by_its_structure():
    roles = roles_of(Case("torch-training").path)
    assert {role for name, role in roles.items() if name.startswith("optimizer.")} == {"optimizer"}
    assert {role for name, role in roles.items() if name.startswith("model.")} <= {"weight", "buffer"}
