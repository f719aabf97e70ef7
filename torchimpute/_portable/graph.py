"""From a function that treats each row alike to a graph for any number of rows.

A trace runs the core's code as it is, but has the batch size written into it. So the function
is traced for two rows and for three, and each size that differs is a multiple of the batch size.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_aggregate
from torch.fx.proxy import GraphAppendingTracer

from . import lowering, scalars

aten = torch.ops.aten

# They keep the cells in their order, unless they change their number.
RESHAPES = {
    aten.view, aten._unsafe_view, aten.unsqueeze, aten.squeeze, aten.expand, aten.select,
    aten.slice, aten.alias,
}  # fmt: skip


class Builder:
    """A graph in the making. Its values are `fx.Proxy`s, which stand for tensors."""

    def __init__(self) -> None:
        self._root, self._tracer = nn.Module(), GraphAppendingTracer(fx.Graph())
        self._constants: dict[Any, tuple[Tensor, fx.Proxy]] = {}
        self.x: Any = self._tracer.create_proxy("placeholder", "x", (), {})

    def constant(self, tensor: Tensor) -> Any:
        """A buffer that holds a copy of the tensor. Each is stored once."""
        key: Any = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
        if key not in self._constants:
            name = f"constant_{len(self._constants)}"
            self._root.register_buffer(name, tensor.clone(memory_format=torch.contiguous_format))
            self._constants[key] = tensor, self._tracer.create_proxy("get_attr", name, (), {})
        return self._constants[key][1]

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """One step of the graph. A step on constants alone is worked out now."""
        leaves: list[Any] = []
        map_aggregate((args, kwargs), leaves.append)
        if not any(isinstance(leaf, fx.Proxy) for leaf in leaves):
            return function(*args, **kwargs)
        args, kwargs = map_aggregate(
            (args, kwargs), lambda leaf: self.constant(leaf) if isinstance(leaf, Tensor) else leaf
        )
        # Without a device, a result follows its input to wherever the module has been moved.
        kwargs = {key: value for key, value in kwargs.items() if key != "device"}
        return self._tracer.create_proxy("call_function", function, args, kwargs)

    def demand(self, condition: Any, message: str) -> None:
        """A check of shapes or dtypes, which an export settles and leaves out."""
        self.call(torch._assert, condition, message)

    def map_rows(self, function: Callable[[Tensor], Tensor], rows: Any, example: Tensor) -> Any:
        """`function` of the `rows`, which are like `example`."""
        two, three = (_trace(function, example.repeat(count, 1)) for count in (2, 3))
        if [n.target for n in two.graph.nodes] != [n.target for n in three.graph.nodes]:
            raise NotImplementedError("its steps depend on the number of rows")
        pairs = dict(zip(two.graph.nodes, three.graph.nodes, strict=True))
        count, values = rows.size(0), dict[fx.Node, Any]()

        def general(mine: Any, other: Any) -> Any:
            if isinstance(mine, fx.Node):
                return values[mine]
            if isinstance(mine, list | tuple):
                return [general(*pair) for pair in zip(mine, other, strict=True)]
            if repr(mine) == repr(other):
                return mine
            if not isinstance(mine, int) or 3 * mine != 2 * other:
                raise NotImplementedError("its sizes do not follow the number of rows")
            return count if mine == 2 else count * (mine // 2)

        for node, other_node in pairs.items():
            if node.op == "placeholder":
                values[node] = rows
            elif node.op == "get_attr":
                values[node] = getattr(two, node.target)
            elif node.op == "output":
                result = general(node.args, other_node.args)[0]
            elif (source := _reshaped(node)) and (shape := _free_shape(node, other_node)):
                values[node] = values[source]
                if _shape(source) != _shape(node):
                    values[node] = self.call(torch.reshape, values[source], shape)
            elif node.target is aten.bmm.default:
                pair = [_factor(arg, values) for arg in node.args]
                shared = any(isinstance(own, Tensor) for own in pair)
                values[node] = self.call(torch.matmul if shared else torch.bmm, *pair)
            elif scalars.would_round(node):
                values[node] = scalars.exactly(self.call, node, general(node.args, other_node.args))
            else:
                kwargs = {
                    key: general(own, other_node.kwargs[key]) for key, own in node.kwargs.items()
                }
                values[node] = self.call(
                    node.target, *general(node.args, other_node.args), **kwargs
                )
        return result

    def finish(self, result: Any, name: str) -> fx.GraphModule:
        graph = self._tracer.graph
        graph.output(result.node)
        graph.eliminate_dead_code()
        return fx.GraphModule(self._root, graph, name)


def _trace(function: Callable[[Tensor], Tensor], rows: Tensor) -> fx.GraphModule:
    def batched(rows: Tensor) -> Tensor:
        with lowering.StandIns():
            return function(rows)

    # Without steps in place, nothing can change a constant or hide from the search for dead code.
    traced = make_fx(torch.func.functionalize(batched), lowering.decompositions())(rows)
    traced.graph.eliminate_dead_code()
    return traced


def _reshaped(node: Any) -> fx.Node | None:
    """Where a run of reshapes began. `vmap` makes many, and an export's time grows with them."""
    source = node
    while getattr(source.target, "overloadpacket", None) in RESHAPES and (
        _shape(source).numel() == _shape(source.args[0]).numel()
    ):
        source = source.args[0]
    return None if source is node else source


def _factor(node: Any, values: dict[fx.Node, Any]) -> Any:
    """A constant matrix without its expansion to the batch, which ONNX Runtime would carry out."""
    source: Any = _reshaped(node) or node
    while source.target is aten.clone.default:
        source = _reshaped(source.args[0]) or source.args[0]
    if source.target is aten.expand.default and isinstance(
        matrix := values[source.args[0]], Tensor
    ):
        shape = _shape(node)[1:]
        if matrix.shape[-2:] == shape and matrix.numel() == shape.numel():
            return matrix.reshape(shape)
    return values[node]


def _free_shape(node: fx.Node, other_node: fx.Node) -> list[int]:
    """The node's shape with -1 for the size that follows the rows; empty if several do."""
    shape = [a if a == b else -1 for a, b in zip(_shape(node), _shape(other_node), strict=True)]
    return shape if shape.count(-1) <= 1 else []


def _shape(node: fx.Node) -> torch.Size:
    return node.meta["val"].shape
