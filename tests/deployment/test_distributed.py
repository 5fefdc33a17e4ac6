import re
import socket

import numpy as np
import pytest
from support import example, run_python

torch = pytest.importorskip("torch")
STEPS = 5


def losses_by_autograd():
    mlp = example("distributed_mlp")
    data, wanted, *weights = (tensor.double() for tensor in mlp.problem())
    for _ in range(STEPS):
        weights = [each.detach().requires_grad_() for each in weights]
        loss = ((data @ weights[0] @ weights[1]).relu() - wanted).square().mean()
        loss.backward()
        weights = [each - mlp.RATE * each.grad for each in weights]
        yield loss.item()


def test_two_processes_with_one_cold_cache_train_as_one_pytorch_process_does(compiling, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    done = run_python(
        *("-m", "torch.distributed.run", "--nproc-per-node=2"),
        *("--master-addr=127.0.0.1", f"--master-port={port}"),
        *("examples/distributed_mlp.py", f"--steps={STEPS}"),
        GLOO_SOCKET_IFNAME="lo",
        NCCL_SOCKET_IFNAME="lo",
        TILEDSL_CACHE=str(tmp_path),
    )
    assert done.returncode == 0, done.stderr
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", done.stdout)]
    np.testing.assert_allclose(losses, list(losses_by_autograd()), atol=2e-6)
    assert (np.diff(losses) < 0).all()
    assert {path.suffix for path in tmp_path.glob("*/*")} == {".tiledsl"}
