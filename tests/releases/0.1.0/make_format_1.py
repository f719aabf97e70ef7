"""How format-1.pt and format-1.json were made, with version 0.1.0.

Every later version must load that file and give those answers, so do not run this again.
"""

import json
from pathlib import Path

import numpy as np
import polars as pl

from torchimpute import Imputer

generator = np.random.default_rng(0)
length = generator.uniform(1, 9, 40).round(1)
width = (length**0.5 + generator.normal(0, 0.1, 40)).round(2)
width[::7] = np.nan
size = np.where(length > 5, "large", "small")
table = pl.DataFrame({"id": range(40), "length": length, "width": width, "size": size})
rows = {"length": [2.0, None, 7.5], "width": [None, 2.8, None], "size": ["small", None, None]}

imputer = Imputer(n_neighbors=12, bounds=(0, None)).fit(table)
found = imputer.explain(pl.DataFrame(rows))
answers = {name: getattr(found, name).to_dict(as_series=False) for name in ("values", "std")}
imputer.save(Path(__file__).with_name("format-1.pt"))
Path(__file__).with_name("format-1.json").write_text(json.dumps({"rows": rows} | answers) + "\n")
