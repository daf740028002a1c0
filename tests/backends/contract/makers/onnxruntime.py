import onnxruntime

from tests.backends.contract.makers.onnx_graph import as_text, save_standard_graph


def onnx(form, folder):
    save_standard_graph(form, folder / "model.onnx")
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(names, as_text(inputs)), strict=True))
