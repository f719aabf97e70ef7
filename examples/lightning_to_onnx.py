"""Train on a frame with categories in Lightning, resume from a checkpoint, and serve through ONNX.

It needs lightning, onnxscript and onnxruntime. The table is Wine (Forina and others), with two
columns cut into categories and a fifth of its cells hidden. No file that it writes holds a row.
"""

import lightning
import numpy as np
import onnxruntime
import pandas as pd
import torch
from lightning.pytorch.callbacks import WeightAveraging
from sklearn.datasets import load_wine
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from torchimpute import Imputer

torch.manual_seed(0)
wine = load_wine(as_frame=True)
frame = wine.data[["alcohol", "malic_acid", "flavanoids", "proline"]].assign(
    color=pd.qcut(wine.data.color_intensity, 3, ["pale", "medium", "deep"]),
    hue=np.where(wine.data.hue > 0.9, "yellowish", "bluish"),
)
frame = frame.mask(np.random.default_rng(0).random(frame.shape) < 0.2)
labels, held_out = torch.tensor(wine.target.to_numpy()), np.arange(len(frame)) % 3 == 0
imputer = Imputer(keep_rows=False).fit(frame[~held_out])

# In a tensor, a category is its position among its column's `categories`, and a gap is NaN.
places = {c.name: {k: i for i, k in enumerate(c.categories)} for c in imputer.columns[4:]}
coded = frame.assign(**{name: frame[name].astype(object).map(own) for name, own in places.items()})
x = torch.tensor(coded.to_numpy(np.float32))


class Classifier(lightning.LightningModule):
    def __init__(self, n_codes, imputer=None):
        super().__init__()
        self.save_hyperparameters(ignore="imputer")
        self.imputer = imputer or Imputer()  # a checkpoint's state_dict restores what it learnt
        self.scale = nn.BatchNorm1d(4)
        self.embeddings = nn.ModuleList(nn.Embedding(size, 2) for size in n_codes)
        self.head = nn.Sequential(nn.Linear(4 + 2 * 2 + 6, 32), nn.ReLU(), nn.Linear(32, 3))

    def forward(self, x):
        filled = self.imputer(x)
        vectors = [own(filled[:, 4 + j].long()) for j, own in enumerate(self.embeddings)]
        return self.head(torch.cat([self.scale(filled[:, :4]), *vectors, x.isnan().float()], 1))

    def training_step(self, batch):
        x, y = batch
        masked = x.masked_fill(torch.rand_like(x) < 0.1, torch.nan)  # other gaps at each step
        return nn.functional.cross_entropy(self(masked), y)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)


def train(model, epochs, resume=None):
    average = WeightAveraging(avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.9))
    trainer = lightning.Trainer(
        max_epochs=epochs, callbacks=[average], accelerator="cpu", logger=False,
        enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
    )  # fmt: skip
    loader = DataLoader(TensorDataset(x[~held_out], labels[~held_out]), 30, shuffle=True)
    trainer.fit(model, loader, ckpt_path=resume)
    trainer.save_checkpoint("classifier.ckpt")
    print(f"Trained for {trainer.global_step} steps")


train(Classifier(imputer.n_codes, imputer), 10)
train(Classifier(imputer.n_codes), 20, resume="classifier.ckpt")  # as another process would

model = Classifier.load_from_checkpoint("classifier.ckpt").eval()
predicted = model(x[held_out]).argmax(1)
print(f"Test accuracy {(predicted == labels[held_out]).float().mean():.2f}")

model.imputer = model.imputer.portable()
torch.onnx.export(model, (x[:4],), "classifier.onnx", dynamic_shapes=[{0: "rows"}], verbose=False)
(scores,) = onnxruntime.InferenceSession("classifier.onnx").run(None, {"x": x[held_out].numpy()})
print(f"ONNX Runtime agrees on {100 * np.mean(scores.argmax(1) == predicted.numpy()):.0f}% of rows")
