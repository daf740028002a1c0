"""Code generated from proto/ by `make proto`."""

from google.protobuf.descriptor_pool import DescriptorPool

# tritonclient registers the same `inference` package in the default pool, and may be imported in the same process.
POOL = DescriptorPool()
