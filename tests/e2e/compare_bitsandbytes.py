"""Compares 8-bit AdamW with bitsandbytes', which is not in the environment.

pip install --no-deps --target DIR bitsandbytes
PYTHONPATH=DIR ./dev test tests/e2e/compare_bitsandbytes.py -rP
"""

import bitsandbytes
import pytest
import torch

from tests.e2e import reference
from tests.e2e.test_8bit import EIGHT_BIT, whole_state


@pytest.mark.parametrize("steps", [1, 10])
def test_codes_and_losses_agree_with_bitsandbytes(ballast, rows_spec, tmp_path, steps):
    folder = reference.save_model(tmp_path / "m", hidden_size=128, intermediate_size=256)
    rows = reference.random_rows([64] * 40)
    optimizer_spec = EIGHT_BIT | {"max_grad_norm": 0}
    job = ballast.train(
        rows_spec(folder, rows, training={"steps": steps}, optimizer=optimizer_spec)
    )
    ours = whole_state(job.checkpoints()[-1])

    model = reference.load_model(folder)
    optimizer = bitsandbytes.optim.AdamW8bit(model.parameters(), lr=1e-3, weight_decay=0)
    for step in range(steps):
        optimizer.zero_grad()
        loss = reference.batch_loss(model, rows[4 * step :][:4])
        loss.backward()
        optimizer.step()
    print(f"bitsandbytes {bitsandbytes.__version__}, step {steps}:", end=" ")
    print(f"loss {job.column('loss')[-1]:.6f}, theirs {loss.item():.6f}")
    assert job.column("loss")[-1] == pytest.approx(loss.item(), rel=1e-3)

    for kind, theirs in [("exp_avg", "state1"), ("exp_avg_sq", "state2")]:
        gaps = torch.cat(
            [
                (ours[f"{kind}_codes/{name}"].int() - state[theirs].flatten().int()).abs()
                for name, parameter in model.named_parameters()
                if (state := optimizer.state[parameter])[theirs].dtype == torch.uint8
            ]
        )
        equal, near = ((gaps <= most).float().mean().item() for most in (0, 1))
        print(f"{kind}: {len(gaps)} codes, {equal:.2%} equal, {near:.2%} within one")
        assert steps > 1 or near > 0.999
