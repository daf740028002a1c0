"""Passes X to another model and returns its Y, or its error. The request's parameters say which model, and how."""

import asyncio
import json

import numpy as np

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    async def execute(self, requests):
        return [await self.respond(request) for request in requests]

    async def respond(self, request):
        options = json.loads(request.parameters())
        call = pb_utils.InferenceRequest(
            model_name=options["model"],
            model_version=options.get("version", -1),
            inputs=request.inputs(),
            requested_output_names=[options.get("output", "Y")],
        )
        match options.get("how"):
            case "async":
                responses = await asyncio.gather(call.async_exec(), call.async_exec())
            case "decoupled":
                responses = list(call.exec(decoupled=True))
            case "async decoupled":
                responses = list(await call.async_exec(decoupled=True))
            case _:
                responses = [call.exec()]
        parts = [np.zeros(0, np.int32)]
        for response in responses:
            if response.has_error():
                error = pb_utils.TritonError(response.error().message(), response.error().code())
                return pb_utils.InferenceResponse(error=error)
            parts += [tensor.as_numpy() for tensor in response.output_tensors()]
        return pb_utils.InferenceResponse([pb_utils.Tensor("Y", np.concatenate(parts))])
