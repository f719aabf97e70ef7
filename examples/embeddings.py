"""From a frame with categories to embeddings, training, a checkpoint and an ONNX file.

It needs onnxscript and onnxruntime. The table is Wine (Forina and others), with two columns cut
into categories and a fifth of its cells hidden.
"""

import numpy as np
import onnxruntime
import pandas as pd
import torch
from sklearn.datasets import load_wine
from torch import nn

from torchimpute import Imputer

torch.manual_seed(0)
wine = load_wine(as_frame=True)
frame = wine.data[["alcohol", "malic_acid", "flavanoids", "proline"]].assign(
    color=pd.qcut(wine.data.color_intensity, 3, ["pale", "medium", "deep"]),
    hue=np.where(wine.data.hue > 0.9, "yellowish", "bluish"),
)
frame = frame.mask(np.random.default_rng(0).random(frame.shape) < 0.2)
labels, held_out = torch.tensor(wine.target.to_numpy()), np.arange(len(frame)) % 3 == 0
train, test = frame[~held_out], frame[held_out]


class Classifier(nn.Module):
    def __init__(self, imputer):
        super().__init__()
        self.imputer = imputer
        self.embeddings = nn.ModuleList(nn.Embedding(size, 2) for size in imputer.n_codes)
        self.head = nn.Sequential(nn.Linear(4 + 2 * 2 + 6, 32), nn.ReLU(), nn.Linear(32, 3))

    def forward(self, rows):
        return self.classify(*self.imputer.encode(rows))

    def classify(self, numbers, codes, missing):
        vectors = [embedding(codes[:, j]) for j, embedding in enumerate(self.embeddings)]
        return self.head(torch.cat([numbers, *vectors, missing.float()], 1))


# With draw=True, each step sees other plausible values.
model = Classifier(Imputer(draw=True, keep_rows=False).fit(train))
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
for _ in range(60):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(train), labels[~held_out]).backward()
    optimizer.step()

torch.save(model.state_dict(), "classifier.pt")
model.load_state_dict(torch.load("classifier.pt", weights_only=True))
predicted = model.eval()(test).argmax(1)
print(f"Test accuracy {(predicted == labels[held_out]).float().mean():.2f}")


class Served(nn.Module):
    """Takes floats: the four numbers, then each category's position among its `categories`."""

    def __init__(self):
        super().__init__()
        self.fill, self.model, numbers = model.imputer.portable(), model, train.iloc[:, :4]
        self.register_buffer("mean", torch.tensor(numbers.mean().tolist()))
        self.register_buffer("std", torch.tensor(numbers.std(ddof=0).tolist()))

    def forward(self, x):
        filled = self.fill(x)
        numbers = (filled[:, :4] - self.mean) / self.std
        return self.model.classify(numbers, filled[:, 4:].long(), x.isnan())


positions = {c.name: {k: i for i, k in enumerate(c.categories)} for c in model.imputer.columns[4:]}
x = test.assign(**{name: test[name].astype(object).map(own) for name, own in positions.items()})
x = torch.tensor(x.to_numpy(np.float32))
torch.onnx.export(
    Served().eval(), (x[:4],), "classifier.onnx", dynamic_shapes=[{0: "rows"}], verbose=False
)
(scores,) = onnxruntime.InferenceSession("classifier.onnx").run(None, {"x": x.numpy()})
print(f"ONNX Runtime agrees on {100 * np.mean(scores.argmax(1) == predicted.numpy()):.0f}% of rows")
