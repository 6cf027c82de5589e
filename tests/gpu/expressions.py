"""Expressions on which to compare the emulator with CuPy. `new(dtype, shape)` gives zeros, by default 2 x 3."""

import itertools

DTYPES = ["?", "i1", "u1", "i4", "i8", "u8", "f2", "f4", "f8"]
ARRAYS = [f"new('{dtype}')" for dtype in DTYPES]
FEW_ARRAYS = [f"new('{dtype}')" for dtype in ("?", "i1", "f4")]
SCALARS = ["True", "1", "-1", "1000", "2**63", "2**70", "0.5", "1e300", "np.True_", "np.int8(1)", "np.int64(1)"]
SCALARS += ["np.float32(1)", "np.float64(1)", "new('f8', ())"]
STRANGERS = ["Code.ONE", "Status.OK", "Number(1)", "Fraction(1)", "'1'", "[1, 1, 1]", "(1, 1, 1)", "range(3)"]
STRANGERS += ["np.array(1)", "np.ones(1)", "np.ones(3)", "np.longdouble(1)", "np.datetime64(1, 'D')"]
LAYOUTS = ["new()", "new().T", "new()[:, ::2]", "new()[::-1]", "new()[:0]", "new('f8', (0, 3))", "new('f8', (2, 0))"]
LAYOUTS += ["xp.broadcast_to(new(), (4, 2, 3))", "new('f8', (4, 2, 3)).transpose(1, 2, 0)"]
LAYOUTS += ["new()[0]", "new('f8', 0)", "new('f8', ())"]

OPERATORS = ["+", "-", "*", "/", "//", "%", "**", "&", "|", "^", "<<", "<", "==", "!=", ">="]
UNARY = ["abs", "ceil", "exp", "floor", "frexp", "isfinite", "isnan", "log", "log1p", "logical_not", "negative"]
UNARY += ["rint", "sign", "sin", "sqrt", "square"]
BINARY = ["add", "copysign", "equal", "fmax", "hypot", "ldexp", "logical_and", "maximum", "minimum", "subtract"]
REDUCTIONS = ["all", "any", "argmax", "argmin", "argsort", "cumsum", "max", "mean", "min", "prod", "std", "sum"]
OF_ONE_ARRAY = """
    xp.array({}) | xp.asarray({}) | xp.asarray({}, dtype='f4') | xp.array({}, order='C') | xp.ascontiguousarray({})
    {}.astype('f4') | {}.astype(float, copy=False) | {}.copy() | xp.copy({}) | {}.ravel() | {}.reshape(-1)
    {}.flatten() | {}.T | {}[..., None] | {}[...] | {}[[0]] | {}[..., [0]] | {}[:0] | {}.take(new('i8', 0)) | {}.get()
    {}.squeeze() | {}.view('u1') | xp.empty_like({}) | xp.zeros_like({}) | xp.full_like({}, 1) | {} + 1 | -{} | ~{}
    abs({}) | +{} | xp.where({0} > 0, {0}, 0) | xp.where({0} > 0, 1, 0.5) | xp.concatenate([{0}, {0}])
    xp.stack([{0}, {0}], axis=-1) | xp.moveaxis({}, 0, -1) | xp.swapaxes({}, -1, -2) | xp.diagonal({}) | xp.triu({})
    xp.tril({}, -1) | xp.diff({}) | xp.repeat({}, 2) | xp.sort({}) | xp.count_nonzero({}) | xp.count_nonzero({}, axis=0)
    xp.linalg.norm({}) | xp.linalg.norm({}, axis=-1) | xp.clip({}, 0, 1) | xp.array_equal({0}, {0})
    xp.allclose({0}, {0}) | xp.isin({0}, {0}) | xp.searchsorted(new('f8', 3), {}) | {}.round() | xp.flip({})
    xp.broadcast_to({0}, (1, *{0}.shape)) | {0}.reshape(1, *{0}.shape) | {0}.reshape({0}.shape[::-1])
    xp.expand_dims({}, 0) | {}.real | {}.mT | len({}) | list({}) | bool({}) | int({}) | float({}) | {}.item()
    {}.tolist() | range({}) | format({}, '.1f') | np.asarray({}) | np.sum({}) | np.sqrt({}) | np.shape({}) | np.ndim({})
    np.result_type({}) | divmod({}, 2)
"""
WITH_A_VALUE = """
    xp.where(new('?'), {}, new('f4')) | xp.where({}, new(), 0) | xp.maximum(new('f4'), {}) | np.add({}, new('i1'))
    xp.sqrt({}) | xp.full(3, {}) | xp.full(3, {}, 'f8') | new().fill({}) | new().__setitem__(0, {}) | new()[{}]
    new('i1').__setitem__(..., {}) | new().__setitem__([0], {}) | xp.asarray({}) | xp.clip(new(), {}, None)
    xp.isin(new(), {}) | xp.searchsorted(new('f8', 3), {}) | xp.concatenate([new('f8', 3), {}]) | new().take({})
    xp.broadcast_to({}, (2, 3)) | xp.sum({}) | xp.ascontiguousarray({}) | xp.zeros_like({}) | xp.flatnonzero({})
    xp.array_equal(new(), {}) | xp.copyto(new(), {})
"""
OTHERS = """
    xp.divide(new(), 2, where=new('?')) | xp.add(new(), 1, out=new()) | xp.add(new(), 1, new()) | xp.add(1, 2)
    xp.add(new(), 1, out=new('i8')) | xp.add(new(), 1, dtype='f4') | xp.add(new(), 1, order='F')
    xp.add(new(), 1, out=np.zeros((2, 3))) | xp.add(new(), 1, out=new('i8'), casting='unsafe') | xp.add(new(), new().T)
    xp.add.reduce(new()) | xp.add.accumulate(new()) | xp.maximum.reduce(new()) | xp.maximum.accumulate(new())
    np.add.reduce(new()) | np.maximum.reduce(new()) | np.maximum.accumulate(new()) | np.logical_or.reduce(new())
    xp.add.at(new(), new('i8', 2), 1) | xp.multiply.outer(new(), new()) | xp.add.reduceat(new(), new('i8', 2))
    new().max(initial=0) | new().sum(where=True) | new().sum(axis=(0, 1), keepdims=True) | new().sum(dtype='f4')
    new().sum(axis=2) | new().argmax(axis=0, keepdims=True) | new().argsort(kind='stable') | new().argsort(stable=True)
    xp.argsort(new(), kind='stable') | xp.argsort(new(), kind='mergesort') | xp.sort(new(), kind='quicksort')
    new().astype('f4', order='F') | new().astype('f4', casting='safe') | new().astype('U3') | new().astype(object)
    new().astype('>f8') | new().astype(np.longdouble) | new().take(new('i8', 1), mode='clip')
    new().reshape(6, order='F') | new().reshape(6, copy=False) | new().clip(min=0) | new().item(0) | new().ctypes
    new().flags.writeable | new().flags['C_CONTIGUOUS'] | new().setflags(write=False) | xp.errstate | xp.zeros(3, 'U1')
    xp.zeros(3, object) | xp.zeros(3, '>f8') | xp.zeros(3, np.longdouble) | xp.zeros(3, 'M8[D]')
    xp.zeros(new('i8', ())) | xp.zeros(-1) | xp.zeros((2, 3), order='F') | xp.empty((0, 3)) | xp.ones((2, 0, 3))
    xp.full((0, 3), 1.0) | xp.eye(0) | xp.eye(2, k=1) | xp.arange(0) | xp.arange(3) | xp.arange(0, 1, 0.5)
    xp.arange(np.int32(3)) | xp.linspace(0, 1, 3) | xp.zeros(3, like=None) | xp.asarray(['a']) | xp.asarray([None])
    xp.asarray([]) | xp.asarray([new(), new()]) | xp.asarray([new('f8', ()), 1.0]) | xp.asarray(np.zeros((2, 3)).T)
    xp.asarray(np.zeros((4, 2, 3)).transpose(1, 2, 0)) | xp.asarray(np.zeros((0, 3))) | xp.asarray(np.zeros(3, '>f8'))
    xp.asarray(np.broadcast_to(0.0, (2, 3))) | xp.array(new(), ndmin=3) | xp.array(new(), copy=False)
    xp.array(new(), 'f4', copy=False) | xp.asarray(new(), copy=True) | new()[2] | new()[0, 0, 0] | new()[new('i8', 4)]
    new()[:, new('i4', (2, 2))] | new()[new('f8', 1)] | new()[new('?')] | new()[new('?', 2)] | new()[:, new('?', 3)]
    new()[new('?', 3)] | new()[new('?', 2), new('?', 3)] | new()[[]] | new()[new('?', 2), 0]
    new()[new('i8', 2), new('i8', 2)] | new()[: new('i8', ())] | new()[new('i8', ())] | new()[np.zeros(2, bool)]
    new()[new('u8', 1)] | new().T[new('i8', 2)] | new()[[[0], [1]]] | new()[new('?', ())]
    new().__setitem__(new('?'), 1) | new().__setitem__((new('?', 2), 0), 1) | new().__setitem__(0, new('f8', (1, 3)))
    new().__setitem__(..., np.zeros((2, 3))) | new().__setitem__(slice(None), np.zeros((2, 3)))
    new('i8').__setitem__(0, new('f8', 3)) | xp.broadcast_to(new(), (2, 2, 3)).fill(0)
    new().set(np.zeros((2, 3), 'f4')) | new().set(np.zeros((2, 3))) | new().set(np.zeros(6))
    new()[:, ::2].set(np.zeros((2, 2))) | new().set(new()) | new().get(out=np.zeros((2, 3)))
    new().get(out=np.zeros((2, 3), 'f4')) | new().get(out=np.zeros((2, 6))[:, ::2]) | new() @ new().T
    new() @ np.ones(3) | np.ones(2) @ new() | new() @ [1, 1, 1] | new('i8') @ new('i8').T | new() @ 2
    xp.concatenate([new(), new('f4')], axis=1) | xp.concatenate(new()) | xp.concatenate([new('i1'), new('u1')])
    xp.unravel_index(new('i8', 2), (2, 3)) | xp.unravel_index(new('i4', (2, 1)), (2, 3))
    xp.unravel_index(new('i8', 0), (2,)) | xp.unravel_index(new('i8', 1), ())
    xp.take_along_axis(new(), new('i8'), axis=1) | xp.bincount(new('i8', 3)) | xp.bincount(new('i8', 0))
    xp.bincount(new('i8', 0), minlength=2) | xp.bincount(new('f8', 3)) | xp.flatnonzero(new()) | xp.repeat(new(), 0.5)
    xp.repeat(new('f8', 2), [0, 0]) | xp.repeat(new(), np.array(1)) | xp.repeat(new(), Code.ONE) | xp.nonzero(new())
    xp.unique(new('f8', 0)) | xp.repeat(new('f8', 2), new('i8', 2)) | xp.einsum('ij->i', new())
    xp.searchsorted(new('f8', 0), new()) | xp.searchsorted(new('f8', 3), new(), side='right')
    xp.diff(new(), prepend=0) | xp.quantile(new(), 0.5) | xp.quantile(new(), [0.5]) | xp.isin(new(), [1, 2])
    np.isin(new(), [1, 2]) | 0 in new() | np.isin(new(), new()) | np.concatenate([new(), np.zeros((2, 3))])
    np.where(new('?'), np.ones(3), 0) | hash(new()) | np.zeros(3)[new('i8', 1)]
    np.zeros((2, 3)).__setitem__(..., new()) | np.float64(new('f8', ())) | round(new('f8', ()))
    np.array([new('f8', ())]) | np.allclose(new(), 0) | np.allclose(new(), np.zeros(3)) | np.isclose(new('f8', ()), 2)
    np.allclose(new(), [0, 0, 0]) | np.median(new()) | np.broadcast_shapes(new().shape, ()) | [0, 1][new('i8', ())]
"""


def _each(templates, *choices):
    return [template.format(*chosen) for template in templates for chosen in itertools.product(*choices)]


def _listed(text):
    return [part.strip() for line in text.strip().splitlines() for part in line.split(" | ")]


EXPRESSIONS = [
    *_each(["{} {} {}"], ARRAYS, ["+", "/", "**", "&", "<"], ARRAYS),
    *_each(["{0} {1} {2}", "{2} {1} {0}"], FEW_ARRAYS, OPERATORS, SCALARS),
    *_each(["{0} {1} {2}", "{2} {1} {0}"], FEW_ARRAYS[1:], ["+", "<", "==", "!="], [*STRANGERS, "None"]),
    *_each(["{}.__i{}__({})"], FEW_ARRAYS, ["add", "truediv", "or"], ARRAYS + SCALARS + STRANGERS),
    *_each(["xp.{}({})"], UNARY, ARRAYS),
    *_each(["xp.{}({}, {})"], BINARY, FEW_ARRAYS, [*ARRAYS, "1", "0.5"]),
    *_each(["{1}.{0}()", "xp.{0}({1}, axis=-1)"], REDUCTIONS, ARRAYS + LAYOUTS),
    *_each(_listed(OF_ONE_ARRAY), FEW_ARRAYS + LAYOUTS),
    *_each(_listed(WITH_A_VALUE), ["1", "0.5", "np.int8(1)", "new('i8', ())", *STRANGERS]),
    *_listed(OTHERS),
]
