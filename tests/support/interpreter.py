"""Takes repeated bookkeeping out of Triton's interpreter. What a kernel computes stays the same."""

import dataclasses
import functools


@functools.cache
def speed_up():
    from triton.runtime import interpreter

    prepared, dtypes = set(), {}

    def prepare_once(function, prepare=interpreter._patch_lang):
        """Triton swaps in its interpreted language on every call, and swaps it out afterwards."""
        if function.__module__ not in prepared:
            prepared.add(function.__module__)
            prepare(function)
        return interpreter._LangPatchScope()

    def numpy_dtype(dtype, look_up=interpreter._get_np_dtype):
        """Triton builds its table of types again for each look-up."""
        if (name := dtype.scalar.name) not in dtypes:
            dtypes[name] = look_up(dtype)
        return dtypes[name]

    interpreter._patch_lang, interpreter._get_np_dtype = prepare_once, numpy_dtype
    # It repeats each integer operation in 64 bits, for a check that only its debug mode makes.
    builder = interpreter.interpreter_builder
    assert not builder.options.debug
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
