"""How the CPU kernels are compiled and cached."""

import contextlib
import hashlib
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numba import njit, types
from numba.core.imputils import RefType, iternext_impl
from numba.extending import intrinsic, lower_builtin, models, register_jitable, register_model

from gpusmo.kernels import maths

# Kernels allocate nothing, so reference counting is off: it would be atomic traffic between
# threads. Division follows IEEE rather than raising.
_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}

# Numba's disk cache notices an edit only to a kernel's own file, and no change of settings. This
# stamp of both goes into each kernel's name, and so into the name of its cache file.
_ROOT = Path(maths.__file__).parent
_SOURCES = [_ROOT / "maths.py", *sorted([*_ROOT.glob("host/*.py"), *_ROOT.glob("cpu/**/*.py")])]
_STAMP = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:8]
_STAMP += os.environ.get("NUMBA_BOUNDSCHECK", "")


def kernel(function: Callable[..., Any]) -> Any:
    """An entry point: compiled on first use, cached on disk, and run without the GIL."""
    function.__qualname__ += f"_{_STAMP}"
    compiled = njit(nogil=True, **_OPTIONS)(function)
    # With nowhere to write, each process compiles for itself.
    with contextlib.suppress(RuntimeError):
        compiled.enable_caching()
    return compiled


def inlined(function: Callable[..., Any]) -> Any:
    """A function that kernels call, and into which LLVM folds their constants."""
    return register_jitable(forceinline=True, **_OPTIONS)(function)


class _Claims(types.SimpleIteratorType):
    """Its value is the address of a queue."""

    def __init__(self) -> None:
        super().__init__("Claims", types.int64)


@register_model(_Claims)
class _ClaimsModel(models.PrimitiveModel):
    def __init__(self, manager: Any, claims: _Claims) -> None:
        super().__init__(manager, claims, manager.lookup(types.int64).get_value_type().as_pointer())


@lower_builtin("iternext", _Claims)
@iternext_impl(RefType.UNTRACKED)
def _claim(context: Any, builder: Any, signature: Any, arguments: Any, result: Any) -> None:
    one = context.get_constant(types.int64, 1)
    item = builder.atomic_rmw("add", arguments[0], one, "monotonic")
    result.set_valid(builder.icmp_signed("<", item, builder.load(builder.gep(arguments[0], [one]))))
    result.yield_(item)


def _claims(typing: Any, queue: Any) -> Any:
    """Iterate over the items that this thread takes, atomically, from `queue`: [next, stop]."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.make_array(queue)(context, builder, arguments[0]).data

    return _Claims()(queue), emit


claims: Any = intrinsic(_claims)

# Every function of `maths`, but the primitives that `simd` defines.
for _name, _function in inspect.getmembers(maths, inspect.isfunction):
    if _name not in maths.PRIMITIVES:
        inlined(_function)
