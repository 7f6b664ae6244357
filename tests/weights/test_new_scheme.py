"""A quantization scheme that is defined here alone: int8, packed under names of its own."""

import json
from dataclasses import dataclass

import pytest
import torch
from safetensors.torch import save_file

from longstride.errors import SetupError
from longstride.layers.parallel import TensorParallel
from longstride.models.loader import checkpoint_views, load_weights, size_in_bytes
from longstride.models.registry import build_model, open_model_config
from longstride.target_worker.weights import TargetWeights
from longstride.v1.worker_pb2 import WeightStep
from longstride.weights.files import open_tensors
from longstride.weights.quantization import QUANT_METHODS
from longstride.weights.quantization.base import QuantizationConfig, QuantizedWeight, dense
from tests.support.rig import Rig
from tests.support.tiny_models import TINY_CONFIG, write_target
from tests.support.tree_logits import check_logits
from tests.support.weight_steps import update


@dataclass(frozen=True)
class Int8Weight(QuantizedWeight):
    scheme = "int8"
    values: torch.Tensor  # [out_features, in_features]
    steps: torch.Tensor  # [out_features, 1]

    @property
    def shape(self):
        return self.values.shape

    @property
    def tensors(self):
        return {"weight": self.values, "steps": self.steps}

    def with_tensors(self, tensors):
        return Int8Weight(tensors["weight"], tensors["steps"])

    def __getitem__(self, index):
        return self.map(lambda tensor: tensor[index])

    def columns(self, span):
        return Int8Weight(self.values[:, span.start : span.stop], self.steps)

    def dequantize(self):
        return self.values * self.steps

    def copy_(self, source):
        source = source if isinstance(source, Int8Weight) else to_int8(dense(source))
        self.values.copy_(source.values)
        self.steps.copy_(source.steps)

    def operands(self, x):
        return x, self.dequantize()  # A real scheme would give its tensors to a kernel.

    @staticmethod
    def empty(shape):
        return Int8Weight(torch.empty(shape, dtype=torch.int8), torch.empty(shape[0], 1))


def to_int8(matrix):
    steps = matrix.abs().amax(1, keepdim=True) / 127
    return Int8Weight((matrix / steps).round().to(torch.int8), steps)


@dataclass(frozen=True, kw_only=True)
class Int8Config(QuantizationConfig):
    scheme, group_size = "int8", 0
    linear_method = staticmethod(Int8Weight.empty)

    def standardize(self, tensors):
        return dict(tensors)

    def stored_names(self, key, tensors):
        return {f"{key}_packed", f"{key}_steps"} if f"{key}_packed" in tensors else set()

    def mismatch(self, key, tensors, shape):
        return "" if tensors[f"{key}_packed"].shape == shape else "has the wrong shape"

    def read(self, key, tensors):
        return Int8Weight(tensors[f"{key}_packed"], tensors[f"{key}_steps"])


@pytest.fixture
def int8(tmp_path, monkeypatch):
    """The checkpoint's folder, and its dequantized model in transformers."""
    monkeypatch.setitem(QUANT_METHODS, "int8", lambda section, name: Int8Config())
    model, tensors = write_target(tmp_path / "plain"), {}
    for key, tensor in model.state_dict().items():
        if key.endswith("_proj.weight"):
            tensor.copy_((weight := to_int8(tensor)).dequantize())
            tensors |= {f"{key}_packed": weight.values, f"{key}_steps": weight.steps}
        else:
            tensors[key] = tensor
    save_file(tensors, tmp_path / "model.safetensors")
    config = TINY_CONFIG | {"model_type": "llama", "quantization_config": {"quant_method": "int8"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path, model


def test_it_is_served_and_updated_in_its_own_format(int8):
    rig = check_logits(*int8)
    model, fingerprint = rig.verifier.model, rig.replica.weights_fingerprint
    assert model.layers[0].self_attn.qkv_proj.weight.dtype == torch.int8
    assert size_in_bytes(model, torch.float32) == sum(each.nbytes for each in model.parameters())
    assert not update(TargetWeights(rig.target), WeightStep(folder=str(int8[0])))
    assert rig.replica.weights_fingerprint == fingerprint


def test_it_is_sharded(int8):
    folder, reference = str(int8[0]), int8[1].model.layers[0].mlp.down_proj.weight
    config, parts = open_model_config(folder, None, "model"), []
    for rank in range(2):
        model = build_model(config, TensorParallel(rank, 2))
        load_weights(model, open_tensors(folder, None), "model", torch.device("cpu"), torch.float32)
        parts.append(dense(dict(checkpoint_views(model))["layers.0.mlp.down_proj.weight"]))
    assert torch.cat(parts, 1).equal(reference)


def test_a_missing_tensor_is_named(int8):
    tensors = {key: each.clone() for key, each in open_tensors(str(int8[0]), None).items()}
    del tensors["layers.1.mlp.up_proj.weight_steps"]
    save_file(tensors, int8[0] / "model.safetensors")
    with pytest.raises(SetupError, match=r"lacks tensors: layers\.1\.mlp\.up_proj\.weight_steps"):
        Rig(int8[0])
