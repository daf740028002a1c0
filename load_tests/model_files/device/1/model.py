import json

import triton_python_backend_utils as pb_utils
from load_tests.device_backend import Device, answer


class TritonPythonModel:
    def initialize(self, args):
        self.device = Device(json.loads(args["model_config"]))

    def execute(self, requests):
        arrays = [pb_utils.get_input_tensor_by_name(request, "X").as_numpy() for request in requests]
        self.device.run(sum(map(len, arrays)))
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", answer(x))]) for x in arrays]

    def finalize(self):
        self.device.close()
