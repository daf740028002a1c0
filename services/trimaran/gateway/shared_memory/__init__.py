"""The shared memory that clients register, on the host or on a GPU."""
