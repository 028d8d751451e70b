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

    for kind, number in [("exp_avg", 1), ("exp_avg_sq", 2)]:
        gaps, values, errors = [], [], []
        for name, parameter in model.named_parameters():
            state = optimizer.state[parameter]
            theirs = state[f"state{number}"].flatten()
            if theirs.dtype == torch.uint8:
                # In a block of zeros, such as an unused token's, every code means 0.
                used = state[f"absmax{number}"].repeat_interleave(256) > 0
                assert torch.equal(used, ours[f"{kind}_scales/{name}"].repeat_interleave(256) > 0)
                codes = torch.stack([ours[f"{kind}_codes/{name}"], theirs])[:, used].long()
                gaps.append((codes[0] - codes[1]).abs())
                # After one step a moment is the gradient, or its square, times a constant.
                true = parameter.grad.view(-1, 256) ** number
                true = (true / true.abs().amax(1, keepdim=True)).flatten()[used]
                values.append(true.abs())
                errors.append((state[f"qmap{number}"][codes] - true).abs())
        equal, near = ((torch.cat(gaps) <= most).float().mean().item() for most in (0, 1))
        print(f"{kind}: {len(torch.cat(gaps))} codes, {equal:.2%} equal, {near:.2%} within one")
        if steps == 1:
            apart = torch.cat(gaps) > 1
            our_error, their_error = torch.cat(errors, 1)[:, apart].mean(1).tolist()
            print(f"  those further apart: at most {torch.cat(values)[apart].max():.1e} of their")
            print(f"  block's largest; mean error {our_error:.1e}, theirs {their_error:.1e}")
            assert our_error <= their_error
