import jax
import jax.numpy as jnp

from tests.backends.contract.standard import WEIGHT
from trimaran.model.datatypes import numpy_dtype

jax.config.update("jax_enable_x64", True)


@jax.jit
def _standard(inputs):
    rows = inputs["A"].shape[0]
    return {
        "MIX": jnp.tanh(inputs["A"] * WEIGHT + inputs["B"]),
        "ROWS": jnp.full((rows, 1), rows, jnp.int32),
        **{name.replace("IN_", "OUT_"): array[:, ::-1] for name, array in inputs.items() if name.startswith("IN_")},
    }


def jax_export(form, folder):
    batch, length = jax.export.symbolic_shape("batch, length")
    specs = {name: jax.ShapeDtypeStruct((batch, length), jnp.float32) for name in "AB"}
    specs |= {f"IN_{datatype}": jax.ShapeDtypeStruct((batch, 2), numpy_dtype(datatype)) for datatype in form.datatypes}
    (folder / "model.jax").write_bytes(jax.export.export(_standard, platforms=("cpu", "cuda"))(specs).serialize())
    return _standard
