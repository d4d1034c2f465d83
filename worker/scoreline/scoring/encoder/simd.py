"""512-bit vector intrinsics for numba. LLVM lowers them to any CPU's registers without reordering float sums.

Arrays must be one-dimensional and contiguous, and `index` is in items. As in all numba code, bounds are not checked.
"""

import operator
from collections.abc import Callable
from functools import partial
from itertools import starmap
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.registry import cpu_target
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 16
# Adding this to a float32 of smaller magnitude leaves the nearest integer in the low mantissa bits.
ROUNDING_BIAS = 1.5 * 2**23

Emitter = Callable[..., Any]


class _VectorType(types.Type):
    def __init__(self, item_type: Any, count: int) -> None:
        self.llvm_type = ir.VectorType(item_type, count)
        super().__init__(str(self.llvm_type))


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: _VectorType) -> None:
        super().__init__(manager, numba_type, numba_type.llvm_type)  # type: ignore[no-untyped-call]


_BYTE, _SHORT, _INT = map(ir.IntType, (8, 16, 32))
_FLOATS = _VectorType(ir.FloatType(), LANES)
_SHORTS = _VectorType(_SHORT, 2 * LANES)
_BYTES = _VectorType(_BYTE, 4 * LANES)
_INTS = ir.VectorType(_INT, LANES)


def _emit_operation(emit: Emitter, context: Any, builder: Any, arguments: Any) -> Any:
    """Call `emit`, passing each array as its data pointer and each float scalar broadcast to all lanes."""

    def convert_argument(numba_type: Any, value: Any) -> Any:
        if isinstance(numba_type, types.Array):
            return context.make_array(numba_type)(context, builder, value).data
        if isinstance(numba_type, types.Float):
            return _broadcast_scalar(builder, context.cast(builder, value, numba_type, types.float32))
        return value

    return emit(builder, *starmap(convert_argument, arguments)) or context.get_dummy_value()


def _define_intrinsic(result_type: Any) -> Callable[[Emitter], Any]:
    """Return a decorator that turns an IR emitter into a numba intrinsic.

    With tuple arguments, the intrinsic is applied to each item and returns a tuple, which stays in registers.
    """

    def decorate_emitter(emit: Emitter) -> Any:
        def resolve_signature(_: Any, *argument_types: Any) -> Any:
            count = max(
                (len(numba_type) for numba_type in argument_types if isinstance(numba_type, types.UniTuple)), default=0
            )
            return_type = types.UniTuple(result_type, count) if count else result_type

            def generate_code(context: Any, builder: Any, _: Any, packed: Any) -> Any:
                arguments = list(zip(argument_types, cgutils.unpack_tuple(builder, packed[0]), strict=True))
                results = [
                    _emit_operation(emit, context, builder, _select_tuple_items(builder, arguments, index))
                    for index in range(count or 1)
                ]
                return context.make_tuple(builder, return_type, results) if count else results[0]

            return return_type(types.StarArgTuple.from_types(argument_types)), generate_code

        return intrinsic(resolve_signature)

    return decorate_emitter


def _select_tuple_items(builder: Any, arguments: Any, index: int) -> Any:
    for numba_type, value in arguments:
        yield (
            (numba_type.dtype, builder.extract_value(value, index))
            if isinstance(numba_type, types.UniTuple)
            else (numba_type, value)
        )


def _overload_operator(function: Any, emit: Emitter) -> None:
    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _emit_operation(emit, context, builder, zip(signature.args, values, strict=True))

    type_callable(function)(lambda _: lambda first, second: _FLOATS if first == _FLOATS else None)
    for second in _VectorType, types.Float:
        lower_builtin(function, _VectorType, second)(generate_code)


def _broadcast_scalar(builder: Any, value: Any) -> Any:
    return _select_lanes(
        builder, builder.insert_element(ir.VectorType(value.type, 1)(None), value, _INT(0)), [0] * LANES
    )


def _select_lanes(builder: Any, vector: Any, lane_indices: Any) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INT, len(lane_indices))(list(lane_indices)))


def _get_pointer(builder: Any, array: Any, index: Any, llvm_type: Any) -> Any:
    return builder.bitcast(builder.gep(array, [index]), llvm_type.as_pointer())


def _emit_load(llvm_type: Any, builder: Any, array: Any, index: Any) -> Any:
    return builder.load(_get_pointer(builder, array, index, llvm_type), align=1)


def _emit_store(builder: Any, array: Any, index: Any, value: Any) -> None:
    builder.store(value, _get_pointer(builder, array, index, value.type), align=1)


def _call_llvm_intrinsic(name: str, builder: Any, *values: Any, llvm_type: Any = _FLOATS.llvm_type) -> Any:
    function_type = ir.FunctionType(llvm_type, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, f"llvm.{name}"), values)


def _emit_select(comparison: str, builder: Any, first: Any, second: Any) -> Any:
    return builder.select(builder.fcmp_ordered(comparison, first, second), first, second)


def _emit_reduction(emit: Emitter, count: int, builder: Any, values: Any) -> Any:
    while (half := values.type.count // 2) >= count:
        values = emit(
            builder, _select_lanes(builder, values, range(half)), _select_lanes(builder, values, range(half, 2 * half))
        )
    results = [builder.extract_element(values, _INT(lane)) for lane in range(count)]
    return cgutils.pack_array(builder, results) if count > 1 else results[0]


_overload_operator(operator.add, ir.IRBuilder.fadd)
_overload_operator(operator.sub, ir.IRBuilder.fsub)
_overload_operator(operator.mul, ir.IRBuilder.fmul)
_overload_operator(operator.truediv, ir.IRBuilder.fdiv)

# Arguments are (array, index), and for `store_vector` also the value.
load_floats = _define_intrinsic(_FLOATS)(partial(_emit_load, _FLOATS.llvm_type))
load_shorts = _define_intrinsic(_SHORTS)(partial(_emit_load, _SHORTS.llvm_type))
load_bytes = _define_intrinsic(_BYTES)(partial(_emit_load, _BYTES.llvm_type))
store_vector = _define_intrinsic(types.none)(_emit_store)

# Lane-wise operations.
broadcast_float = _define_intrinsic(_FLOATS)(lambda _, value: value)
create_zero_shorts = _define_intrinsic(_SHORTS)(lambda _: _SHORTS.llvm_type(None))
negate_shorts = _define_intrinsic(_SHORTS)(ir.IRBuilder.neg)
compute_abs = _define_intrinsic(_FLOATS)(partial(_call_llvm_intrinsic, "fabs.v16f32"))
multiply_add = _define_intrinsic(_FLOATS)(partial(_call_llvm_intrinsic, "fma.v16f32"))
select_max = _define_intrinsic(_FLOATS)(partial(_emit_select, ">"))
select_min = _define_intrinsic(_FLOATS)(partial(_emit_select, "<"))

# Reductions across lanes. `reduce_to_four_sums` sums the lanes that are equal modulo 4.
reduce_max = _define_intrinsic(types.float32)(partial(_emit_reduction, partial(_emit_select, ">"), 1))
reduce_sum = _define_intrinsic(types.float32)(partial(_emit_reduction, ir.IRBuilder.fadd, 1))
reduce_to_four_sums = _define_intrinsic(types.UniTuple(types.float32, 4))(
    partial(_emit_reduction, ir.IRBuilder.fadd, 4)
)


@_define_intrinsic(types.none)
def prefetch_address(builder: Any, array: Any, index: Any) -> None:
    """`index` may be out of bounds."""
    address, (read_access, locality, data_cache) = _get_pointer(builder, array, index, _BYTE), map(_INT, (0, 3, 1))
    _call_llvm_intrinsic("prefetch.p0", builder, address, read_access, locality, data_cache, llvm_type=ir.VoidType())


@_define_intrinsic(_FLOATS)
def multiply_by_item(builder: Any, values: Any, array: Any, index: Any) -> Any:
    return builder.fmul(values, _broadcast_scalar(builder, _emit_load(ir.FloatType(), builder, array, index)))


@_define_intrinsic(types.none)
def scatter_bytes(builder: Any, array: Any, index: Any, stride: Any, values: Any) -> None:
    """Store each lane's low byte, in contiguous groups of four that start `stride` bytes apart."""
    low_bytes = builder.trunc(builder.bitcast(values, _INTS), ir.VectorType(_BYTE, LANES))
    groups = builder.bitcast(low_bytes, ir.VectorType(_INT, 4))
    for group in range(4):
        _emit_store(builder, array, index, builder.extract_element(groups, _INT(group)))
        index = builder.add(index, stride)


@_define_intrinsic(_FLOATS)
def scale_by_exp2(builder: Any, values: Any, biased_exponents: Any) -> Any:
    """Return `values * 2 ** n`, where `biased_exponents` holds the integers `n` plus `ROUNDING_BIAS`."""
    exponents = builder.shl(builder.bitcast(biased_exponents, _INTS), _INTS([23] * LANES))
    return builder.bitcast(builder.add(builder.bitcast(values, _INTS), exponents), _FLOATS.llvm_type)


@_define_intrinsic(_SHORTS)
def add_products(builder: Any, sums: Any, array: Any, index: Any, signed: Any) -> Any:
    """Multiply each group of four `signed` bytes by four unsigned bytes of `array`, and add adjacent products to
    `sums`.

    The sum of two products must fit int16. `sums` wraps on overflow.
    """
    unsigned = builder.bitcast(_broadcast_scalar(builder, _emit_load(_INT, builder, array, index)), _BYTES.llvm_type)
    return builder.add(sums, _multiply_add_pairs(builder, unsigned, signed, _SHORTS.llvm_type))


@_define_intrinsic(_FLOATS)
def sum_adjacent_pairs(builder: Any, shorts: Any) -> Any:
    return builder.sitofp(_multiply_add_pairs(builder, shorts, shorts.type([1] * 2 * LANES), _INTS), _FLOATS.llvm_type)


def _multiply_add_pairs(builder: Any, left: Any, right: Any, llvm_type: Any) -> Any:
    """Multiply lane-wise and add adjacent pairs, like x86 `pmadd`. Bytes in `left` are unsigned."""
    count, has_byte_lanes, features = left.type.count, left.type.element == _BYTE, get_cpu_features()
    if "avx512bw" in features:
        return _call_llvm_intrinsic(
            f"x86.avx512.{'pmaddubs.w' if has_byte_lanes else 'pmaddw.d'}.512",
            builder,
            left,
            right,
            llvm_type=llvm_type,
        )
    if "avx2" in features:
        name = f"x86.avx2.pmadd.{'ub.sw' if has_byte_lanes else 'wd'}"
        half_type = ir.VectorType(llvm_type.element, llvm_type.count // 2)
        halves = [
            _call_llvm_intrinsic(
                name,
                builder,
                _select_lanes(builder, left, lane_indices),
                _select_lanes(builder, right, lane_indices),
                llvm_type=half_type,
            )
            for lane_indices in (range(count // 2), range(count // 2, count))
        ]
        return builder.shuffle_vector(*halves, ir.VectorType(_INT, llvm_type.count)(list(range(llvm_type.count))))
    wide_type = ir.VectorType(llvm_type.element, count)
    products = builder.mul(
        (builder.zext if has_byte_lanes else builder.sext)(left, wide_type), builder.sext(right, wide_type)
    )
    return builder.add(*(_select_lanes(builder, products, range(first, count, 2)) for first in (0, 1)))


def get_cpu_features() -> set[str]:
    """Return the CPU features that numba compiles for."""
    feature_string = cpu_target.target_context.codegen().magic_tuple()[2]
    return {feature[1:] for feature in feature_string.split(",") if feature.startswith("+")}
