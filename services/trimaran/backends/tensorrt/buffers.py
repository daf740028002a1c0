"""The GPU memory that holds a batch."""

from trimaran.cuda import Device, DeviceMemory


class TensorBuffers:
    """GPU memory for each input and output, which all of an instance's contexts share. It only grows."""

    def __init__(self, device: Device) -> None:
        self.moves = 0  # rises whenever addresses that were given out become invalid
        self._device = device
        self._memory: dict[str, DeviceMemory] = {}

    def reserve(self, name: str, size_bytes: int) -> int:
        if name in self._memory and self._memory[name].size_bytes < size_bytes:
            self.moves += 1
            self._memory.pop(name).close()
        if name not in self._memory:
            self._memory[name] = self._device.allocate(size_bytes)
        return self._memory[name].address

    def address(self, name: str) -> int:
        return self._memory[name].address

    def size_bytes(self, name: str) -> int:
        return self._memory[name].size_bytes if name in self._memory else 0

    def close(self) -> None:
        while self._memory:
            self._memory.popitem()[1].close()
