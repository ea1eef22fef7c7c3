"""Guard around a training loop of your own: python examples/plain_loop.py"""

import memwarden
import torch

device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
model = torch.nn.Sequential(torch.nn.Linear(64, 512), torch.nn.ReLU(), torch.nn.Linear(512, 1)).to(device)
optimizer = torch.optim.AdamW(model.parameters())

with memwarden.Guard(total_steps=200, gc_steps=100) as guard:
    for step in range(1, 201):
        batch = torch.randn(256, 64, device=device)
        (model(batch) - batch.mean(1, keepdim=True)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        guard.step()
        if step % 100 == 0:
            with guard.phase("eval"), torch.no_grad():
                model(torch.randn(100_000, 64, device=device))
            print(step, guard.peaks())
