import numpy as np
import openvino

from tests.backends.contract.makers.onnx_graph import save_standard_graph


def _runner(path):
    compiled = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})

    def run(inputs):
        results = compiled(
            {name: array.astype(bytes) if array.dtype == object else array for name, array in inputs.items()}
        )
        return {port.any_name: np.array(array) for port, array in results.items()}

    return run


def openvino_onnx(form, folder):
    save_standard_graph(form, folder / "model.onnx")
    return _runner(folder / "model.onnx")


def openvino_ir(form, folder):
    source = folder / "source.onnx"
    save_standard_graph(form, source)
    openvino.save_model(openvino.convert_model(source), folder / "model.xml", compress_to_fp16=False)
    source.unlink()
    return _runner(folder / "model.xml")
