"""SIMD for Numba: `lanes(array, n)` views an array's last dimension as one n-wide number.

Such numbers take + - * / and abs, also with plain numbers, so a kernel reads like scalar code and
compiles to vector instructions on any CPU without relying on LLVM's loop vectorizer.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model
from numba.np.arrayobj import populate_array

Emit = Callable[..., ir.Value]

SHUFFLES = {
    "+avx512bw": ("llvm.x86.avx512.pshuf.b.512", 64),
    "+avx2": ("llvm.x86.avx2.pshuf.b", 32),
}


class Lanes(types.Type):
    def __init__(self, scalar: types.Number, width: int) -> None:
        self.scalar, self.width = scalar, width
        super().__init__(f"{scalar}x{width}")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Lanes) -> None:
        scalar = manager.lookup(kind.scalar).get_value_type()
        super().__init__(manager, kind, ir.VectorType(scalar, kind.width))


@intrinsic(prefer_literal=True)
def lanes(typing: Any, array: Any, width: Any) -> Any:
    """A view of a contiguous array whose last dimension has the constant length `width`."""
    kind = types.Array(Lanes(array.dtype, width.literal_value), array.ndim - 1, "C", aligned=False)
    return kind(array, width), _view


@intrinsic(prefer_literal=True)
def vectors(typing: Any, array: Any, width: Any) -> Any:
    """A view of a contiguous array whose last dimension is a whole number of `width` lanes."""
    kind = types.Array(Lanes(array.dtype, width.literal_value), array.ndim, "C", aligned=False)
    return kind(array, width), _view


@intrinsic
def numbers(typing: Any, array: Any) -> Any:
    """The inverse of `lanes`."""
    return types.Array(array.dtype.scalar, array.ndim + 1, "C")(array), _view


def _view(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
    old, new = signature.args[0], signature.return_type
    source = context.make_array(old)(context, builder, args[0])
    view = context.make_array(new)(context, builder)
    size = cgutils.intp_t(context.get_abi_sizeof(context.get_data_type(new.dtype)))
    shape = [*cgutils.unpack_tuple(builder, source.shape), builder.udiv(source.itemsize, size)]
    strides = [*cgutils.unpack_tuple(builder, source.strides), size]
    if new.ndim == old.ndim:
        shape[-2], strides[-2] = builder.udiv(shape[-2], size.type(new.dtype.width)), size
    data = builder.bitcast(source.data, view.data.type)
    populate_array(view, data, shape[: new.ndim], strides[: new.ndim], size, source.meminfo)
    if context.enable_nrt:
        context.nrt.incref(builder, new, view._getvalue())
    return view._getvalue()


def _typed(emit: Emit, *kinds: Any, result: Any = None) -> Any:
    """Type an operation on lanes. Plain numbers among its operands are copied to every lane."""
    wide = next(kind for kind in kinds if isinstance(kind, Lanes))

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        vector = context.get_value_type(wide)
        first = ir.Constant(ir.VectorType(ir.IntType(32), wide.width), None)
        operands = []
        for value, kind in zip(args, kinds, strict=True):
            if not isinstance(kind, Lanes):
                scalar = context.cast(builder, value, kind, wide.scalar)
                value = builder.insert_element(vector(ir.Undefined), scalar, ir.IntType(32)(0))
                value = builder.shuffle_vector(value, value, first)
            operands.append(value)
        return emit(builder, *operands)

    return (result or wide)(*kinds), generate


def _unary(emit: Emit) -> Any:
    return intrinsic(lambda typing, a: _typed(emit, a))


def _binary(emit: Emit, result: Any = None) -> Any:
    return intrinsic(lambda typing, a, b: _typed(emit, a, b, result=result))


def _call(builder: ir.IRBuilder, name: str, *args: ir.Value) -> ir.Value:
    kind = ir.FunctionType(args[0].type, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def _llvm(name: str) -> Emit:
    def emit(builder: ir.IRBuilder, *args: ir.Value) -> ir.Value:
        vector = args[0].type
        return _call(builder, f"llvm.{name}.v{vector.count}{vector.element.intrinsic_name}", *args)

    return emit


def _bits(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    whole = isinstance(a.type.element, ir.IntType)
    flags = (builder.icmp_unsigned if whole else builder.fcmp_ordered)("<=", a, b)
    packed = builder.bitcast(flags, ir.IntType(a.type.count))
    return builder.zext(packed, ir.IntType(64))


def _pick(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, yes: ir.Value, no: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered("<", a, b), yes, no)


def _reinterpreted(change: Callable[[ir.IRBuilder, ir.Value, Any], ir.Value]) -> Any:
    """An operation on the bits of float64 lanes. It is given the type that makes constants."""

    def emit(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        bits = ir.VectorType(ir.IntType(64), value.type.count)
        changed = change(builder, builder.bitcast(value, bits), lambda n: bits([n] * bits.count))
        return builder.bitcast(changed, value.type)

    return _unary(emit)


# For a positive x = m · 2ᵉ with m in [1, 2): m, and 2⁵² + 1023 + e. From that sum, 2ᵉ.
mantissa = _reinterpreted(lambda b, x, n: b.or_(b.and_(x, n(2**52 - 1)), n(1023 << 52)))
biased_exponent = _reinterpreted(lambda b, x, n: b.or_(b.lshr(x, n(52)), n(1075 << 52)))
biased_power = _reinterpreted(lambda b, x, n: b.shl(x, n(52)))
sqrt, floor, _abs = (_unary(_llvm(name)) for name in ("sqrt", "floor", "fabs"))
copysign, add_bytes = _binary(_llvm("copysign")), _binary(_llvm("uadd.sat"))  # stops at 255
smaller = _binary(lambda builder, a, b: _pick(builder, a, b, a, b))
larger = _binary(lambda builder, a, b: _pick(builder, b, a, a, b))
like = _binary(lambda builder, model, number: number)  # `number` in every lane
at_most = _binary(_bits, types.uint64)  # bit i is set where lane i of a <= lane i of b
if_less = intrinsic(lambda typing, a, b, yes, no: _typed(_pick, a, b, yes, no))


@intrinsic
def lowest(typing: Any, a: Any) -> Any:
    """The least lane."""

    def emit(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        kind = ir.FunctionType(value.type.element, [value.type])
        name = f"llvm.vector.reduce.fmin.v{a.width}{value.type.element.intrinsic_name}"
        function = cgutils.get_or_insert_function(builder.module, kind, name)
        return builder.call(function, [value], fastmath=["nnan"])

    return _typed(emit, a, result=a.scalar)


@intrinsic
def total(typing: Any, a: Any) -> Any:
    """The sum of the lanes, in any order."""

    def emit(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        scalar = value.type.element
        name = f"llvm.vector.reduce.fadd.v{a.width}{scalar.intrinsic_name}"
        kind = ir.FunctionType(scalar, [scalar, value.type])
        function = cgutils.get_or_insert_function(builder.module, kind, name)
        return builder.call(function, [scalar(-0.0), value], fastmath=["reassoc"])

    return _typed(emit, a, result=a.scalar)


@intrinsic
def look_up(typing: Any, table: Any, codes: Any) -> Any:
    """table[code] for 64 codes and a table of 16 bytes; zeros on a CPU with none of SHUFFLES."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        def pick(a: ir.Value, b: ir.Value, places: Sequence[int]) -> ir.Value:
            mask = ir.VectorType(ir.IntType(32), len(places))(list(places))
            return builder.shuffle_vector(a, b, mask)

        features = context.codegen().magic_tuple()[2].split(",")
        offered = [shuffle for feature, shuffle in SHUFFLES.items() if feature in features]
        if not offered:
            return args[1].type(None)
        (name, width), (entries, places) = offered[0], args
        entries = pick(entries, entries, [i % 16 for i in range(width)])
        parts = [
            _call(builder, name, entries, pick(places, places, range(start, start + width)))
            for start in range(0, 64, width)
        ]
        return pick(parts[0], parts[-1], range(64))

    return codes(table, codes), generate


def _on_bits(emit: Emit, result: Any) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return emit(builder, args[0])

    return intrinsic(lambda typing, bits: (result(types.uint64), generate))


count_bits = _on_bits(lambda builder, bits: builder.ctpop(bits), types.int64)
lowest_bit = _on_bits(lambda builder, bits: builder.cttz(bits, ir.IntType(1)(1)), types.uint64)


@intrinsic
def prefetch(typing: Any, array: Any, count: Any) -> Any:
    """Start loading the first `count` bytes of a contiguous array into the cache."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        source, word = context.make_array(array)(context, builder, args[0]), ir.IntType(32)
        size = args[1]
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        with cgutils.for_range_slice(builder, size.type(0), size, size.type(64)) as (offset, _):
            line = builder.gep(builder.bitcast(source.data, cgutils.voidptr_t), [offset])
            builder.call(function, [line, word(0), word(2), word(1)])
        return context.get_dummy_value()

    return types.none(array, types.intp), generate


def _define(instruction: str, *operators: Any) -> None:
    apply = _binary(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"]))

    def choose(a, b):  # type: ignore[no-untyped-def]  # Numba matches it with the lambda
        if isinstance(a, Lanes) or isinstance(b, Lanes):
            return lambda a, b: apply(a, b)

    for function in operators:
        overload(function, jit_options={"forceinline": True})(choose)


_define("fadd", operator.add, operator.iadd)
_define("fsub", operator.sub, operator.isub)
_define("fmul", operator.mul, operator.imul)
_define("fdiv", operator.truediv, operator.itruediv)
overload(abs)(lambda a: (lambda a: _abs(a)) if isinstance(a, Lanes) else None)
