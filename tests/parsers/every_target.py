from tests.parsers import file_targets, grpc_targets, http_targets, link_targets

TARGETS = {
    "http-connection": http_targets.CONNECTION,
    "http-body": http_targets.BODY,
    "large-json": http_targets.JSON,
    "bytes-tensor": link_targets.STRINGS,
    "grpc-framing": grpc_targets.FRAMING,
    "grpc-message": grpc_targets.MESSAGE,
    "link-frames": link_targets.FRAMES,
    "link-handshake": link_targets.HANDSHAKE,
    "trimaran-yaml": file_targets.SETTINGS,
    "api-keys": file_targets.KEYS,
}
