"""The work with no federation: a bare loop over all the examples, which stay on the device. An epoch is a round."""

import torch
from torch import nn
from work import WORK, end_round, share

from umbel.tasks.image.models import build

shares = zip(*map(share, range(WORK["clients"])), strict=True)
pixels, labels = (torch.cat(list(map(torch.from_numpy, each))).to(WORK["device"]) for each in shares)
model = build(WORK["model"], pixels.shape[1:], 10, hidden=()).to(WORK["device"])
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for _ in range(WORK["rounds"]):
    for batch in torch.randperm(len(labels), device=WORK["device"]).split(WORK["batch"]):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(pixels[batch]), labels[batch])
        loss.backward()
        optimizer.step()
    loss.item()  # waits for the device
    end_round()
