"""The server's control process imports this file, so it must not import the runtime."""

from trimaran.backends import BackendSpec, ModelFile

SPEC = BackendSpec(implementation="npz_backend.runtime:NpzBackend", files=(ModelFile("model.npz"),))
