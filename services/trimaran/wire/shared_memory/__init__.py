"""The shared memory through which large tensors pass between the services of one machine."""
