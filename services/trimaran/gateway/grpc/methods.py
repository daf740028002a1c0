"""Every gRPC method, with what it asks of its caller."""

from typing import NamedTuple

from trimaran.gateway.access.callers import Permission

INFERENCE = "inference.GRPCInferenceService"
HEALTH = "grpc.health.v1.Health"


class Method(NamedTuple):
    permission: Permission
    model_field: str | None  # of its request; with no name there, a call that only reads covers what its caller may see
    category: str  # as --grpc-restricted-protocol names it
    is_audited: bool = False  # as every call for admins is
    changes_field: str = ""  # with anything in this field of its request, it is a call for admins
    takes_bulk: bool = False  # tensors or files


_SHARED_MEMORY_STATUS = Method(Permission.INFER, None, "shared-memory")
_SHARED_MEMORY_CHANGE = Method(Permission.INFER, None, "shared-memory", is_audited=True)

METHODS = {
    f"/{INFERENCE}/ModelInfer": Method(Permission.INFER, "model_name", "inference", takes_bulk=True),
    f"/{INFERENCE}/ModelStreamInfer": Method(Permission.INFER, "model_name", "inference", takes_bulk=True),
    f"/{INFERENCE}/ServerLive": Method(Permission.NONE, None, "health"),
    f"/{INFERENCE}/ServerReady": Method(Permission.NONE, None, "health"),
    f"/{INFERENCE}/ModelReady": Method(Permission.DESCRIBE, "name", "health"),
    f"/{INFERENCE}/ServerMetadata": Method(Permission.DESCRIBE, None, "metadata"),
    f"/{INFERENCE}/ModelMetadata": Method(Permission.DESCRIBE, "name", "metadata"),
    f"/{INFERENCE}/ModelConfig": Method(Permission.DESCRIBE, "name", "model-config"),
    f"/{INFERENCE}/ModelStatistics": Method(Permission.READ, "name", "statistics"),
    f"/{INFERENCE}/RepositoryIndex": Method(Permission.READ, None, "model-repository"),
    f"/{INFERENCE}/RepositoryModelLoad": Method(Permission.ADMIN, "model_name", "model-repository", takes_bulk=True),
    f"/{INFERENCE}/RepositoryModelUnload": Method(Permission.ADMIN, "model_name", "model-repository"),
    f"/{INFERENCE}/SystemSharedMemoryStatus": _SHARED_MEMORY_STATUS,
    f"/{INFERENCE}/SystemSharedMemoryRegister": _SHARED_MEMORY_CHANGE,
    f"/{INFERENCE}/SystemSharedMemoryUnregister": _SHARED_MEMORY_CHANGE,
    f"/{INFERENCE}/CudaSharedMemoryStatus": _SHARED_MEMORY_STATUS,
    f"/{INFERENCE}/CudaSharedMemoryRegister": _SHARED_MEMORY_CHANGE,
    f"/{INFERENCE}/CudaSharedMemoryUnregister": _SHARED_MEMORY_CHANGE,
    f"/{INFERENCE}/TraceSetting": Method(Permission.READ, "model_name", "trace", changes_field="settings"),
    f"/{INFERENCE}/LogSettings": Method(Permission.READ, None, "logging", changes_field="settings"),
    f"/{HEALTH}/Check": Method(Permission.NONE, None, "health"),
    f"/{HEALTH}/Watch": Method(Permission.NONE, None, "health"),
    "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo": Method(Permission.DESCRIBE, None, ""),
    "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo": Method(Permission.DESCRIBE, None, ""),
}
