"""A patched model over several processes computes what its original does in one."""

import pytest
from support.language_models import WIDE, batch_of, error_of, operations_of, pair, results_of


def models_and_batch(mesh):
    models = pair(num_attention_heads=4, num_key_value_heads=2, tie_word_embeddings=False)
    batch = {name: x.to(mesh.device_type) for name, x in batch_of("packed").items()}
    return *(model.to(mesh.device_type) for model in models), batch


def assert_same_gradients(patched, batch, expected, operations):
    found = {}
    names = operations_of(lambda: found.update(results_of(patched, batch)))
    assert {f"tiledsl::{name}" for name in operations} <= names
    for name in list(expected)[1:]:  # Each process has a loss of its own
        whole = found[name].full_tensor() if hasattr(found[name], "placements") else found[name]
        assert error_of(whole, expected[name]) < 2e-5, name


def check_fully_sharded(mesh):
    from torch.distributed.fsdp import fully_shard

    patched, original, batch = models_and_batch(mesh)
    for module in *patched.model.layers, patched:
        fully_shard(module, mesh=mesh)
    own = {name: x.chunk(mesh.size())[mesh.get_rank()] for name, x in batch.items()}
    fused = "varlen_attention", "gated", "add_rms_norm", "linear_cross_entropy_with_gradients"
    assert_same_gradients(patched, own, results_of(original, batch), fused)
    assert dict(patched(**own).items())["logits"].value is None


def check_tensor_parallel(mesh):
    """The sharded Linears keep their own code, and attention takes this process's heads."""
    from torch.distributed.tensor import parallel

    patched, original, batch = models_and_batch(mesh)
    columns = "self_attn.[qkv]_proj", "mlp.gate_proj", "mlp.up_proj"
    plan = dict.fromkeys(columns, parallel.ColwiseParallel())
    plan |= dict.fromkeys(["self_attn.o_proj", "mlp.down_proj"], parallel.RowwiseParallel())
    parallel.parallelize_module(patched.model.layers[0], mesh, plan)
    fused = "varlen_attention", "rope_qk", "swiglu", "linear_cross_entropy_with_gradients"
    assert_same_gradients(patched, batch, results_of(original, batch), fused)


def check_both(mesh):
    check_fully_sharded(mesh)
    check_tensor_parallel(mesh)


@WIDE
@pytest.mark.devices("cpu", "cuda")
def test_fsdp_and_tensor_parallelism(device, tmp_path):
    """NCCL allows one process for each GPU."""
    from support.distributed import on_mesh

    on_mesh(check_both, (2 if device == "cpu" else 1,), device, tmp_path)
