"""Runs a traced function on a test backend."""


def map_on(backend, function, *inputs):
    """Python numbers stay numbers; anything else becomes an array on the backend."""
    device = backend.engine
    with device.activate():
        result = device.map(function, *(x if type(x) in (int, float) else backend.put(x) for x in inputs))
    return tuple(map(backend.get, result)) if isinstance(result, tuple) else backend.get(result)
