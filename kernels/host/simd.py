"""SIMD values for Numba, so that hot loops do not depend on the auto-vectoriser.

A `Lanes` value is an LLVM vector some registers wide. It has + − * /, with scalars too, and the
primitives of `maths`, so the shared formulas run on it unchanged. `zeros` makes one; every other
function takes its type from an argument. Indices count elements of a C-ordered array from its
start, whatever its shape, and are checked only under NUMBA_BOUNDSCHECK=1.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils, config
from numba.core.codegen import get_host_cpu_features
from numba.extending import lower_builtin, models, register_model, type_callable

from gpusmo.kernels import maths

# Kernels call an intrinsic without its first parameter, which a type checker cannot know.
intrinsic: Any = extending.intrinsic

# What Numba compiles for, which NUMBA_CPU_FEATURES can narrow.
_CHOSEN = vars(config)["CPU_FEATURES"]
FEATURES = (get_host_cpu_features() if _CHOSEN is None else _CHOSEN).split(",")
REGISTER_BYTES = 64 if "+avx512f" in FEATURES else 32
# Lets a product and a sum fuse into one instruction; nothing is reordered.
_FUSE = ("contract",)
I32 = ir.IntType(32)


def aligned(size: int, precision: Any) -> Any:
    """An empty array that starts on a cache line, so that no vector load straddles two."""
    raw = np.empty(size + 16, precision)
    skip = -raw.__array_interface__["data"][0] % 64 // raw.itemsize
    return raw[skip : skip + size]


class Lanes(types.Type):
    def __init__(self, dtype: Any, count: int) -> None:
        self.dtype, self.count = dtype, count
        super().__init__(f"Lanes({dtype}, {count})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        element = manager.lookup(lanes.dtype).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(element, lanes.count))


def shuffle(builder: Any, vector: Any, order: Any) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(I32, len(order))(list(order)))


def convert(context: Any, builder: Any, value: Any, source: Any, target: Any) -> Any:
    """Cast a scalar, spread a scalar over lanes, or change the lanes' precision."""
    if not isinstance(target, Lanes):
        return context.cast(builder, value, source, target)
    vector = context.get_value_type(target)
    if not isinstance(source, Lanes):
        scalar = context.cast(builder, value, source, target.dtype)
        first = builder.insert_element(vector(ir.Undefined), scalar, I32(0))
        return shuffle(builder, first, [0] * target.count)
    if source.dtype == target.dtype:
        return value
    if isinstance(target.dtype, types.Integer):
        return builder.trunc(builder.fptosi(value, ir.VectorType(I32, target.count)), vector)
    return (builder.fpext if target.dtype == types.float64 else builder.fptrunc)(value, vector)


def _elementwise(function: Any, arity: int, emit: Callable[..., Any], scalars: bool) -> None:
    """Define `function` on lanes, which scalars join; and on scalars alone, if `scalars`."""

    def result(*operands: Any) -> Any:
        lanes = {operand for operand in operands if isinstance(operand, Lanes)}
        if len(lanes) == 1:
            return lanes.pop()
        return types.float64 if scalars and not lanes else None

    typers: dict[int, Any] = {
        1: lambda x: result(x),
        2: lambda x, y: result(x, y),
        4: lambda x, y, a, b: result(x, y, a, b),
    }
    type_callable(function)(lambda context: typers[arity])

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        target = signature.return_type
        pairs = zip(arguments, signature.args, strict=True)
        return emit(builder, *(convert(context, builder, *pair, target) for pair in pairs))

    patterns = [(Lanes, Lanes), (Lanes, types.Number), (types.Number, Lanes)]
    for pattern in [(types.Any,) * arity] if scalars else patterns:
        lower_builtin(function, *pattern)(lower)


def _constant(like: Any, value: float) -> Any:
    kind = like.type
    return kind([value] * kind.count) if isinstance(kind, ir.VectorType) else kind(value)


def _where_less(builder: Any, x: Any, y: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", x, y), a, b)


def _fmin(builder: Any, x: Any, y: Any) -> Any:
    return _where_less(builder, x, y, x, y)


def _fmax(builder: Any, x: Any, y: Any) -> Any:
    return _where_less(builder, y, x, x, y)


def _fabs(builder: Any, x: Any) -> Any:
    vector = isinstance(x.type, ir.VectorType)
    suffix = f"v{x.type.count}{x.type.element.intrinsic_name}" if vector else x.type.intrinsic_name
    signature = ir.FunctionType(x.type, [x.type])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.fabs.{suffix}")
    return builder.call(function, [x])


def _exp2_series(single: bool) -> list[float]:
    """Coefficients, from f⁰ up, of 2^f on [−½, ½], exact at 0 and good to the last bit or so."""
    if not single:
        return [math.log(2) ** power / math.factorial(power) for power in range(13)]
    nodes = 0.5 * np.cos(np.pi * (np.arange(32) + 0.5) / 32)
    system = nodes[:, None] ** np.arange(1, 7) / np.exp2(nodes)[:, None]
    return [1.0, *map(float, np.linalg.lstsq(system, 1 - np.exp2(-nodes))[0])]


def _exp2(builder: Any, x: Any) -> Any:
    """2^x for x below the overflow threshold, floored well above the (slow) subnormals."""
    single = x.type.element == ir.FloatType()
    width, mantissa, floor = (32, 23, -80.0) if single else (64, 52, -600.0)
    x = _fmax(builder, x, _constant(x, floor))
    # Adding this rounds x to an integer, which lands in the low bits of the mantissa.
    rounder = _constant(x, 1.5 * 2.0**mantissa)
    rounded = builder.fadd(x, rounder)
    fraction = builder.fsub(x, builder.fsub(rounded, rounder))
    *lower, highest = _exp2_series(single)
    power = _constant(x, highest)
    for coefficient in reversed(lower):
        product = builder.fmul(power, fraction, flags=_FUSE)
        power = builder.fadd(product, _constant(x, coefficient), flags=_FUSE)
    bits = ir.VectorType(ir.IntType(width), x.type.count)
    exponent = builder.shl(builder.bitcast(rounded, bits), bits([mantissa] * x.type.count))
    return builder.bitcast(builder.add(builder.bitcast(power, bits), exponent), x.type)


def _tanh(builder: Any, x: Any) -> Any:
    doubled = builder.fmul(x, _constant(x, 2 * math.log2(math.e)))
    power = _exp2(builder, _fmin(builder, doubled, _constant(x, 60.0)))
    one = _constant(x, 1.0)
    return builder.fdiv(builder.fsub(power, one), builder.fadd(power, one))


def where_less(x: Any, y: Any, a: Any, b: Any) -> Any:
    """a where x < y, else b."""
    return np.where(x < y, a, b)


_elementwise(operator.add, 2, lambda builder, x, y: builder.fadd(x, y, flags=_FUSE), False)
_elementwise(operator.sub, 2, lambda builder, x, y: builder.fsub(x, y, flags=_FUSE), False)
_elementwise(operator.mul, 2, lambda builder, x, y: builder.fmul(x, y, flags=_FUSE), False)
_elementwise(operator.truediv, 2, lambda builder, x, y: builder.fdiv(x, y), False)
_elementwise(maths.fmin, 2, _fmin, True)
_elementwise(maths.fmax, 2, _fmax, True)
_elementwise(maths.fabs, 1, _fabs, True)
_elementwise(maths.exp2, 1, _exp2, True)
_elementwise(maths.tanh, 1, _tanh, True)
_elementwise(where_less, 4, _where_less, True)


@intrinsic(prefer_literal=True)
def zeros(typing: Any, array: Any, registers: Any) -> Any:
    """Zeros in the array's precision, a constant number of registers wide."""
    if not isinstance(registers, types.IntegerLiteral):
        return None
    count = registers.literal_value * REGISTER_BYTES * 8 // array.dtype.bitwidth
    lanes = Lanes(array.dtype, count)
    return lanes(array, registers), lambda context, *_: context.get_value_type(lanes)(None)


@intrinsic
def count_of(typing: Any, lanes: Any) -> Any:
    """The number of lanes, as a constant."""
    return types.intp(lanes), lambda context, *_: context.get_constant(types.intp, lanes.count)


@intrinsic
def ramp(typing: Any, like: Any) -> Any:
    """0, 1, 2, ..."""
    steps = [float(lane) for lane in range(like.count)]
    return like(like), lambda context, *_: context.get_value_type(like)(steps)


def _address(
    context: Any, builder: Any, array: Any, arguments: Any, lanes: Any, count: Any = None
) -> Any:
    """A pointer to `lanes` at array[index]. A check covers at most `count` of them, if given."""
    fields, index = context.make_array(array)(context, builder, arguments[0]), arguments[1]
    if context.enable_boundscheck:
        full = index.type(getattr(lanes, "count", 1))
        count = full if count is None else count
        count = builder.select(builder.icmp_signed("<", count, full), count, full)
        with builder.if_then(builder.icmp_signed(">", count, index.type(0))):
            for place in index, builder.sub(builder.add(index, count), index.type(1)):
                cgutils.do_boundscheck(context, builder, place, fields.nitems)
    pointer = builder.gep(fields.data, [index])
    return builder.bitcast(pointer, context.get_value_type(lanes).as_pointer())


@intrinsic
def load(typing: Any, array: Any, index: Any, like: Any) -> Any:
    """array[index : index + count], converted to the type of `like`."""
    stored = Lanes(array.dtype, like.count)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, array, arguments, stored)
        return convert(context, builder, builder.load(address, align=4), stored, like)

    return like(array, types.intp, like), emit


def _masked(builder: Any, name: str, address: Any, count: Any, vector: Any) -> Any:
    """Call llvm.masked.load or .store on the first `count` lanes. A load gives zeros past them."""
    kind, lanes = vector.type, vector.type.count
    count = builder.select(
        builder.icmp_signed("<", count, count.type(lanes)), count, count.type(lanes)
    )
    first = builder.insert_element(ir.VectorType(I32, 1)(None), builder.trunc(count, I32), I32(0))
    places = ir.VectorType(I32, lanes)(list(range(lanes)))
    mask = builder.icmp_signed("<", places, shuffle(builder, first, [0] * lanes))
    operands = (
        [address, I32(1), mask, vector] if name == "load" else [vector, address, I32(1), mask]
    )
    signature = ir.FunctionType(
        kind if name == "load" else ir.VoidType(), [x.type for x in operands]
    )
    full_name = f"llvm.masked.{name}.v{lanes}{kind.element.intrinsic_name}.p0"
    return builder.call(
        cgutils.get_or_insert_function(builder.module, signature, full_name), operands
    )


@intrinsic
def load_some(typing: Any, array: Any, index: Any, count: Any, like: Any) -> Any:
    """`load` of at most `count` elements, and then zeros."""
    stored = Lanes(array.dtype, like.count)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, array, arguments, stored, arguments[2])
        vector = _masked(
            builder, "load", address, arguments[2], context.get_value_type(stored)(None)
        )
        return convert(context, builder, vector, stored, like)

    return like(array, types.intp, types.intp, like), emit


@intrinsic
def store_some(typing: Any, array: Any, index: Any, count: Any, value: Any) -> Any:
    """`store` of at most `count` lanes."""
    stored = Lanes(array.dtype, value.count)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, array, arguments, stored, arguments[2])
        vector = convert(context, builder, arguments[3], value, stored)
        if REGISTER_BYTES == 64:
            _masked(builder, "store", address, arguments[2], vector)
            return
        # Before AVX-512, a masked store can take far longer than a plain one.
        whole = builder.icmp_signed(">=", arguments[2], arguments[2].type(value.count))
        with builder.if_else(whole, likely=True) as (plain, ragged):
            with plain:
                builder.store(vector, address, align=1)
            with ragged:
                _masked(builder, "store", address, arguments[2], vector)

    return types.void(array, types.intp, types.intp, value), emit


@intrinsic
def at(typing: Any, array: Any, index: Any) -> Any:
    """array[index], without Numba's test for a negative index."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, array, arguments, array.dtype))

    return array.dtype(array, types.intp), emit


@intrinsic
def prefetch(typing: Any, array: Any, index: Any) -> Any:
    """Start to fetch array[index]'s cache line, to be written. Any index is safe."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, array, arguments, types.uint8, arguments[1].type(0))
        kind = ir.FunctionType(ir.VoidType(), [address.type, I32, I32, I32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, I32(1), I32(3), I32(1)])

    return types.void(array, types.intp), emit


def _writer(add: bool) -> Any:
    @intrinsic
    def write(typing: Any, array: Any, index: Any, value: Any) -> Any:
        stored = Lanes(array.dtype, value.count) if isinstance(value, Lanes) else array.dtype

        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            address = _address(context, builder, array, arguments, stored)
            result = convert(context, builder, arguments[2], value, stored)
            if add:
                result = builder.fadd(builder.load(address, align=4), result)
            builder.store(result, address, align=4)

        return types.void(array, types.intp, value), emit

    return write


# store(array, index, value) and add_to(array, index, value): lanes or a scalar, in the array's
# precision.
store, add_to = _writer(add=False), _writer(add=True)


# Rows and columns of the square that `transpose` moves.
SQUARE = 8


@intrinsic
def transpose(
    typing: Any, source: Any, index: Any, stride: Any, out: Any, places: Any, first: Any, shift: Any
) -> Any:
    """out[places[first + j] + shift + i] = source[index + i·stride + j] for i, j < SQUARE."""
    lanes, half = Lanes(out.dtype, SQUARE), SQUARE // 2
    zips = [
        [k // 2 + start + k % 2 * SQUARE for k in range(SQUARE)] for start in (0, half)
    ]  # interleave two rows' first halves, and their second

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        source_, index_, stride_, out_, places_, first_, shift_ = arguments
        rows = []
        for i in map(index_.type, range(SQUARE)):
            start = builder.add(index_, builder.mul(stride_, i))
            rows.append(
                builder.load(_address(context, builder, source, (source_, start), lanes), align=4)
            )
        for _ in range(half.bit_length()):
            rows = [
                builder.shuffle_vector(rows[k], rows[k + half], ir.VectorType(I32, SQUARE)(order))
                for k in range(half)
                for order in zips
            ]
        for j, row in enumerate(rows):
            entry = (places_, builder.add(first_, first_.type(j)))
            place = builder.load(_address(context, builder, places, entry, places.dtype))
            target = (out_, builder.add(place, shift_))
            builder.store(row, _address(context, builder, out, target, lanes), align=4)

    index = types.intp
    return types.void(source, index, index, out, places, index, index), emit


def _reduction(combine: Callable[..., Any]) -> Any:
    @intrinsic
    def reduce(typing: Any, lanes: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            vector = arguments[0]
            while (half := vector.type.count // 2) > 0:
                low, high = (shuffle(builder, vector, range(k, k + half)) for k in (0, half))
                vector = combine(builder, low, high)
            return builder.extract_element(vector, I32(0))

        return lanes.dtype(lanes), emit

    return reduce


least, greatest = _reduction(_fmin), _reduction(_fmax)
total = _reduction(lambda builder, x, y: builder.fadd(x, y))
