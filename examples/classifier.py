"""Train a classifier through the layer, on WDBC with half of its cells hidden."""

import numpy as np
import torch
from sklearn.datasets import load_breast_cancer
from sklearn.impute import KNNImputer, SimpleImputer
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler
from torch import nn

from torchimpute import Imputer

SEEDS, EPOCHS = 5, 4


def accuracy(first_layer, x_train, x_test, y_train, y_test, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(first_layer, nn.Linear(30, 32), nn.ReLU(), nn.Linear(32, 2))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(x_train)).split(32):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x_train[rows]), y_train[rows]).backward()
            optimizer.step()
    return (model.eval()(x_test).argmax(1) == y_test).float().mean().item()


table, labels = load_breast_cancer(return_X_y=True)
scores = {"torchimpute": [], "KNNImputer": [], "column mean": []}
for seed in range(SEEDS):
    x = np.where(np.random.default_rng(seed).random(table.shape) < 0.5, np.nan, table)
    *parts, y_train, y_test = train_test_split(x, torch.tensor(labels), random_state=seed)
    scaler = StandardScaler().fit(parts[0])
    train, test = (torch.tensor(scaler.transform(part)).float() for part in parts)

    layer = Imputer().fit(train)
    scores["torchimpute"].append(accuracy(layer, train, test, y_train, y_test, seed))
    for name, peer in (("KNNImputer", KNNImputer()), ("column mean", SimpleImputer())):
        peer.fit(train.numpy())
        filled = (torch.tensor(peer.transform(part.numpy())) for part in (train, test))
        scores[name].append(accuracy(nn.Identity(), *filled, y_train, y_test, seed))

print(f"Held-out accuracy, mean and deviation over {SEEDS} seeds:")
for name, found in scores.items():
    print(f"  {name:12} {np.mean(found):.3f} +- {np.std(found):.3f}")
