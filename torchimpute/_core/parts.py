"""A part of a model: a frozen dataclass of tensors, plain constants and further parts.

Its fields are all that it may read when it fills. So a part can be moved, saved and checked
without any code of its own, and tuning a default never changes a model that was saved before.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Self, get_args

import torch
from torch import Tensor

PARTS: dict[str, type["Part"]] = {}
TENSOR = {"part": "tensor"}  # stands for one in a layout


class Part:
    name: ClassVar[str]  # what it is saved under, and so fixed for good
    nests: ClassVar[bool] = False  # whether the parts inside it model other tables than it does

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            PARTS[cls.name] = cls

    def replace(self, **fields: Any) -> Self:
        return dataclasses.replace(self, **fields)  # type: ignore[type-var]

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        """This part with each of its tensors changed."""
        layout, tensors = flatten(self)
        return assemble(layout, {key: change(tensor) for key, tensor in tensors.items()})

    def to(self, device: torch.device) -> Self:
        return self.map(lambda tensor: tensor.to(device))

    def named_sizes(self) -> dict[str, int]:
        """Named sizes that this part settles for its own tensors and for the parts inside it."""
        return {}

    def is_consistent(self) -> bool:
        """Whatever must hold between its fields that their `Form`s cannot say."""
        return True


class Form:
    """What a tensor must be like, as in `Annotated[Tensor, Form("donors", "features")]`.

    A name stands for the same size throughout a part and the parts inside it, and None for any
    size. Indices must be `below` a size. On a tuple, the form holds for each of its tensors.
    The kernels trust shapes and indices, so `check` holds a model from outside to these.
    """

    def __init__(
        self,
        *shape: str | int | None,
        dtype: torch.dtype = torch.float64,
        below: str | None = None,
        finite: bool = True,
    ) -> None:
        self.shape, self.below, self.finite = shape, below, finite
        self.dtype = torch.long if below else dtype


def flatten(value: Any, path: str = "") -> tuple[Any, dict[str, Tensor]]:
    """A layout that JSON can hold, and the tensors under keys such as "encoding.scale"."""
    if isinstance(value, Tensor):
        return TENSOR, {path: value}
    if not isinstance(value, Part | tuple):
        return value, {}
    layouts = {}
    tensors: dict[str, Tensor] = {}
    for key, item in _items(value).items():
        layouts[key], own = flatten(item, _join(path, key))
        tensors |= own
    return {"part": value.name if isinstance(value, Part) else "tuple"} | layouts, tensors


def assemble(
    layout: Any,
    tensors: Mapping[str, Tensor],
    path: str = "",
    kinds: Callable[[str], Callable[..., Any]] = PARTS.__getitem__,
) -> Any:
    """The inverse of `flatten`. `kinds` gives the class that a part's name stands for."""
    if not isinstance(layout, dict):
        return layout
    if layout == TENSOR:
        return tensors[path]
    items = {
        key: assemble(item, tensors, _join(path, key), kinds)
        for key, item in layout.items()
        if key != "part"
    }
    return tuple(items.values()) if layout["part"] == "tuple" else kinds(layout["part"])(**items)


def within(value: Any) -> Iterator[Part]:
    """Every part in `value`, each before the parts inside it."""
    if isinstance(value, Part):
        yield value
    for item in _items(value).values() if isinstance(value, Part | tuple) else ():
        yield from within(item)


def check(part: Part, sizes: Mapping[str, int] | None = None) -> None:
    """Raise ValueError unless every tensor has its form. `sizes` are those that are settled."""
    known = {**(sizes or {})}
    for name, size in part.named_sizes().items():
        if known.setdefault(name, size) != size:
            raise ValueError(f"{part.name} has {size} {name}, and the model has {known[name]}")
    indices, inner = list[tuple[str, Tensor, str]](), list[Part]()
    for field in dataclasses.fields(part):  # type: ignore[arg-type]
        name, value = f"{part.name}.{field.name}", getattr(part, field.name)
        kind, form, *_ = *get_args(field.type), None, None
        for item in value if isinstance(value, tuple) else (value,):
            if isinstance(form, Form) and not (item is None and type(None) in get_args(kind)):
                _check_tensor(name, item, form, known)
                indices += [(name, item, form.below)] if form.below else []
            elif isinstance(item, Tensor):
                raise ValueError(f"{name} is a tensor, and has no Form")
            elif isinstance(item, Part):
                inner.append(item)
    for name, value, below in indices:
        if ((value < 0) | (value >= known[below])).any():
            raise ValueError(f"{name} holds an index out of range")
    for item in inner:
        check(item, {} if part.nests else known)
    if not part.is_consistent():
        raise ValueError(f"the fields of its {part.name} do not fit together")


def _check_tensor(name: str, tensor: Tensor, form: Form, sizes: dict[str, int]) -> None:
    shape = tuple(
        sizes.setdefault(size, found) if isinstance(size, str) else size or found
        for size, found in zip(form.shape, tensor.shape, strict=False)
    )
    if tensor.dtype != form.dtype or tensor.ndim != len(form.shape) or tensor.shape != shape:
        raise ValueError(f"{name} has dtype {tensor.dtype} and shape {tuple(tensor.shape)}")
    if form.finite and not tensor.isfinite().all():
        raise ValueError(f"{name} holds a value that is not finite")


def _items(value: Any) -> dict[str, Any]:
    """A part's fields, or a tuple's items under their parts' names if those tell them apart."""
    if not isinstance(value, tuple):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    named = {item.name: item for item in value if isinstance(item, Part)}
    return named if len(named) == len(value) else {str(i): item for i, item in enumerate(value)}


def _join(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key
