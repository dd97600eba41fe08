"""A PyTorch loop tracked by MLflow. One line attaches envtrack, and one more times each step's phases.

python train.py && mlflow ui
"""

import mlflow
import torch

import envtrack
import envtrack_torch

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
points = torch.randn(4096, 2, device=device)
labels = (points[:, 0] * points[:, 1] > 0).long()
model = torch.nn.Sequential(torch.nn.Linear(2, 64), torch.nn.ReLU(), torch.nn.Linear(64, 2)).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

with mlflow.start_run() as run:
    mlflow.log_param("lr", 0.01)
    tracking = envtrack.attach(run, extra={"dataset": "quadrants"})
    envtrack_torch.instrument(tracking, model, optimizer)
    for epoch in range(10):
        for batch, wanted in zip(points.split(128), labels.split(128), strict=True):
            loss = torch.nn.functional.cross_entropy(model(batch), wanted)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        mlflow.log_metric("loss", loss.item(), step=epoch)

print(f"mlflow:{run.info.run_id}")
