"""The x86 instructions that multiply registers of bytes and sum them, for `simd.Lanes`."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from gpusmo.kernels.host.simd import FEATURES, I32, REGISTER_BYTES, convert, intrinsic, shuffle

# Whether one instruction multiplies and sums a register of bytes. AVX2 takes three, at half the
# speed, and the sum of two neighbouring products must then fit in 16 bits.
_FUSED_BYTES = ("+avx512vnni" if REGISTER_BYTES == 64 else "+avxvnni") in FEATURES
PAIRED_BYTES = not _FUSED_BYTES and REGISTER_BYTES == 32 and "+avx2" in FEATURES
HAS_BYTE_PRODUCTS = _FUSED_BYTES or PAIRED_BYTES


def _register_of_byte_products(builder: Any, sums: Any, unsigned: Any, signed: Any) -> Any:
    def call(name: str, result: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.x86.{name}")
        return builder.call(function, arguments)

    if not PAIRED_BYTES:
        return call(f"avx512.vpdpbusd.{8 * REGISTER_BYTES}", sums.type, sums, unsigned, signed)
    octets, shorts = ir.VectorType(ir.IntType(8), 32), ir.VectorType(ir.IntType(16), 16)
    pairs = call(
        "avx2.pmadd.ub.sw", shorts, *(builder.bitcast(part, octets) for part in (unsigned, signed))
    )
    return builder.add(sums, call("avx2.pmadd.wd", sums.type, pairs, shorts([1] * 16)))


@intrinsic
def add_byte_products(typing: Any, sums: Any, word: Any, words: Any) -> Any:
    """Add to each lane the product of `word`'s four bytes with its own, less 128 each.

    The arguments are only carried as float32, and the sums are integers: see `from_integers`.
    Where no such instruction exists this is slow, and serves only the tests.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if sums.dtype != types.float32:
            return arguments[0]
        count, whole = REGISTER_BYTES // 4, ir.VectorType(I32, sums.count)
        spread = convert(context, builder, arguments[1], word, sums)
        totals, x, z = (
            builder.bitcast(part, whole) for part in (arguments[0], spread, arguments[2])
        )
        z = builder.xor(z, whole([0x80808080] * sums.count))
        if not HAS_BYTE_PRODUCTS:
            shifts = [whole([bits] * sums.count) for bits in (0, 8, 16, 24)]
            for shift in shifts:
                unsigned = builder.lshr(builder.shl(x, shift), shifts[-1])
                signed = builder.ashr(builder.shl(z, shift), shifts[-1])
                totals = builder.add(totals, builder.mul(unsigned, signed))
            return builder.bitcast(totals, arguments[0].type)
        parts = [
            _register_of_byte_products(
                builder, *(shuffle(builder, part, range(k, k + count)) for part in (totals, x, z))
            )
            for k in range(0, sums.count, count)
        ]
        while len(parts) > 1:
            order = ir.VectorType(I32, 2 * parts[0].type.count)(
                list(range(2 * parts[0].type.count))
            )
            parts = [
                builder.shuffle_vector(*parts[k : k + 2], order) for k in range(0, len(parts), 2)
            ]
        return builder.bitcast(parts[0], arguments[0].type)

    return sums(sums, word, words), emit


@intrinsic
def from_integers(typing: Any, sums: Any) -> Any:
    """The numbers that `add_byte_products` has summed."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        whole = ir.VectorType(ir.IntType(sums.dtype.bitwidth), sums.count)
        return builder.sitofp(builder.bitcast(arguments[0], whole), arguments[0].type)

    return sums(sums), emit
