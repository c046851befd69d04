"""Small models, and checks that the tests of checkpoints share."""

import zipfile
from collections import OrderedDict

import torch
from torch import nn


def net(classes=3):
    layers = {"body": nn.Linear(4, 8), "norm": nn.BatchNorm1d(8), "drop": nn.Dropout(), "head": nn.Linear(8, classes)}
    return nn.Sequential(OrderedDict(layers))


def named(**children):
    return nn.Sequential(OrderedDict(children))


def tied():
    model = named(embed=nn.Embedding(10, 4), out=nn.Linear(4, 10, bias=False))
    model.out.weight = model.embed.weight
    return model


def trained(model, optimizer_class=torch.optim.Adam, **settings):
    optimizer = optimizer_class(model.parameters(), **settings)
    model(torch.randn(5, 4)).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return optimizer


def snapshot(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def same(a, b):
    """Equal values in the same order, whatever the names."""
    a, b = (x.state_dict() if isinstance(x, nn.Module) else x for x in (a, b))
    return len(a) == len(b) and all(torch.equal(x, y) for x, y in zip(a.values(), b.values(), strict=True))


def count(tensors):
    return sum(tensor.numel() for tensor in tensors)


def notes(result):
    return {note.code.removeprefix("checkpoint-"): note.message for note in result.notes}


def rezip(path, change=lambda name, data: data, compression=zipfile.ZIP_STORED):
    """Rewrite each record of a torch.save file; None drops it."""
    with zipfile.ZipFile(path) as archive:
        records = {name: change(name.partition("/")[2], archive.read(name)) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in records.items():
            if data is not None:
                archive.writestr(name, data)
    return path
