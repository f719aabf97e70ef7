"""Check a reference that came from outside. The kernels trust its shapes and indices."""

import torch

from .._options import Options
from .reference import Reference

INDICES = ("source", "first", "categorical", "slots", "rows")
FLAGS = ("empty", "known")
OPTIONAL = ("known", "precision", "relevance")
UNBOUNDED = ("level", "fences", "bounds")  # may hold NaN or infinity


def check(reference: Reference, options: Options) -> None:
    """Raise ValueError unless `fit` could have made tensors like these with `options`."""
    encoding, tensors = reference.encoding, reference.tensors()
    (count, features), columns = reference.donors.shape, len(encoding.first)
    shapes = {
        **dict.fromkeys(("source", "level", "offset", "scale", "average", "mean"), (features,)),
        **dict.fromkeys(("first", "empty"), (columns,)),
        **dict.fromkeys(("fences", "bounds"), (2, columns)),
        **dict.fromkeys(("donors", "known"), (count, features)),
        **dict.fromkeys(("precision", "relevance"), (features, features)),
        "categorical": (len(encoding.slots),),
        "slots": (len(encoding.categorical), max(1, encoding.slots.shape[-1])),
        "rows": (count,),
        "alphas": (max(1, len(reference.alphas)),),
        "blend": (4 if options.method == "auto" else 1, features),
        "noise": (3, features),
    }
    limits = {"source": columns, "categorical": columns, "first": features, "slots": features}
    if not (count and features and columns):
        raise ValueError("it is empty")
    for name, tensor in tensors.items():
        dtype = torch.long if name in INDICES else torch.bool if name in FLAGS else torch.float64
        absent = name in OPTIONAL and tensor.shape == (0,)
        if tensor.dtype != dtype or not (absent or tensor.shape == shapes[name]):
            raise ValueError(f"{name} has dtype {tensor.dtype} and shape {tuple(tensor.shape)}")
        if name in limits and ((tensor < 0) | (tensor >= limits[name])).any():
            raise ValueError(f"{name} holds an index out of range")
        if name not in UNBOUNDED and not tensor.isfinite().all():
            raise ValueError(f"{name} holds a value that is not finite")
    if features != columns and not len(encoding.categorical):
        raise ValueError("its features do not match its columns")
