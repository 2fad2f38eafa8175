"""Repairs to Triton's CPU interpreter, which holds bf16 and fp8 as raw bits and computes on those bits.

Still wrong afterwards: `tl.sum` and `tl.cumsum` of bf16 (cast to fp32 first). Inline assembly and Gluon do not run.
"""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

RAW = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}


def decode(value):
    """`value` as fp32 if it is held as raw bits, else unchanged."""
    if not isinstance(value, interpreter.TensorHandle) or value.dtype.scalar.name not in RAW:
        return value
    bits = torch.from_numpy(np.array(value.data))
    return interpreter.TensorHandle(bits.view(RAW[value.dtype.scalar.name]).float().numpy(), tl.float32)


def encode(numbers, dtype):
    """`numbers` rounded to `dtype` as a GPU would: to nearest even, and saturating for fp8."""
    if dtype.name not in RAW:
        return interpreter.TensorHandle(numbers.astype(interpreter._get_np_dtype(dtype)), dtype)
    values, narrow = torch.from_numpy(np.array(numbers, np.float32)), RAW[dtype.name]
    if dtype.is_fp8():
        values = values.clamp(-torch.finfo(narrow).max, torch.finfo(narrow).max)
    bits = values.to(narrow).view(torch.uint8 if dtype.is_fp8() else torch.uint16)
    return interpreter.TensorHandle(bits.numpy(), dtype)


def repair():
    builder = interpreter.InterpreterBuilder
    binary_op, dot, fp_to_fp = builder.binary_op, builder.create_dot, builder.create_fp_to_fp
    patch_tensor = interpreter._patch_lang_tensor

    def decoded_binary_op(self, a, b, op):
        result = binary_op(self, decode(a), decode(b), op)
        is_raw = a.dtype.scalar.name in RAW and result.data.dtype != bool
        return encode(result.data, a.dtype.scalar) if is_raw else result

    def rounding_fp_to_fp(self, x, dtype, mode):
        return fp_to_fp(self, x, dtype, mode) if mode == interpreter._ir.ROUNDING_MODE.RTZ else self.cast_impl(x, dtype)

    def fused_multiply_add(self, a, b, c):
        return encode(decode(a).data.astype(np.float64) * decode(b).data + decode(c).data, c.dtype.scalar)

    def patch_tensor_with_index(tensor, scope):  # `range(n)` with a run-time n, on Triton 3.6 with NumPy 2.4
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    builder.binary_op = decoded_binary_op
    builder.cast_impl = lambda self, x, dtype: encode(decode(x).data, dtype.scalar)
    builder.create_dot = lambda self, a, b, *rest: dot(self, decode(a), decode(b), *rest)
    builder.create_fma = fused_multiply_add
    builder.create_fneg = lambda self, x: encode(-decode(x).data, x.dtype.scalar)
    builder.create_fp_to_fp = rounding_fp_to_fp
    builder.get_bf16 = lambda self, value: encode(np.array([value]), tl.bfloat16)
    interpreter._patch_lang_tensor = patch_tensor_with_index
    patch_once_per_launch()


def patch_once_per_launch():
    """The interpreter patches the whole language again at each call of a helper, which takes most of its time."""
    patch_language, launch, scopes = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch_language(function)
        return scopes[function.__module__]

    def launch_afresh(self, *args, **kwargs):
        scopes.clear()
        return launch(self, *args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
