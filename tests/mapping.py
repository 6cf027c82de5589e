"""Runs a traced function on a test backend."""

from gpuaurora._device.elementwise import elementwise


def map_on(backend, function, *inputs):
    """Python numbers stay numbers; anything else becomes an array on the backend."""
    device = backend.engine
    with device.activate():
        result = elementwise(device, function, *(x if type(x) in (int, float) else backend.put(x) for x in inputs))
    return tuple(map(backend.get, result)) if isinstance(result, tuple) else backend.get(result)
