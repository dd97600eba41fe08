"""A PyTorch loop tracked by W&B. It does not mention envtrack: being installed is enough.

WANDB_MODE=offline python train.py && envtrack snapshot wandb/latest-run
"""

import torch
import wandb

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
angles = torch.linspace(-3, 3, 2048, device=device).unsqueeze(1)
model = torch.nn.Sequential(torch.nn.Linear(1, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1)).to(device)

with wandb.init(project="envtrack-example", config={"lr": 0.01}) as run:
    optimizer = torch.optim.Adam(model.parameters(), **run.config)
    for step in range(300):
        loss = (model(angles) - angles.sin()).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        run.log({"loss": loss.item()}, step=step)
