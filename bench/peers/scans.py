"""The slope and standard error of each scanned column, given covariates."""

import os
import shutil
import subprocess
import tempfile
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import scipy.sparse

from bench.peers.libraries import thread_pools

MISSING = -1  # in a scanned column


def _slopes(xp, along, square, rss, df):
    coef = along / square
    return coef[..., None], xp.sqrt((rss - coef * along) / (df * square))[..., None]


def _in_blocks(xp, function, columns, block):
    """Join what `function` gives for `block` columns at a time. NumPy takes a block on each core."""
    if not block:
        return function(columns)
    blocks = [columns[start : start + block] for start in range(0, len(columns), block)]
    with ThreadPoolExecutor(os.cpu_count()) as pool, thread_pools().limit(limits=1):
        parts = list((pool.map if xp is np else map)(function, blocks))
    return [xp.concatenate(field) for field in zip(*parts, strict=True)]


def residualised(library, X, y, weights, columns, explicit=False, block=None):
    """Unless `explicit`, what the covariates leave of a column is a difference of squares."""
    xp = library.xp
    if weights is not None:
        root = xp.sqrt(weights)
        X, y, columns = X * root[:, None], y * root, columns * root
    Q = xp.linalg.qr(X)[0]
    y = y - Q @ (y @ Q)
    both = xp.concatenate([Q, y[:, None]], axis=1)

    def sums(columns):
        columns = xp.asarray(columns, dtype=X.dtype)
        crossed = columns @ both
        if explicit:
            return crossed[:, -1], library.squares(library.less_product(columns, crossed[:, :-1], Q.T))
        return crossed[:, -1], library.squares(columns) - library.squares(crossed[:, :-1])

    return _slopes(xp, *_in_blocks(xp, sums, columns, block), y @ y, len(y) - X.shape[1] - 1)


def many_traits(library, X, Y, columns, traits=None, chosen=None):
    """Residualise the traits and the columns, and multiply. The fields are ``(traits, columns, 1)``, or by pair."""
    xp, Q = library.xp, library.xp.linalg.qr(X)[0]
    Y, columns = (library.less_product(A, A @ Q, Q.T) for A in (Y, xp.asarray(columns, dtype=X.dtype)))
    square, rss, df = library.squares(columns), library.squares(Y), len(X) - X.shape[1] - 1
    if traits is None:
        return _slopes(xp, Y @ columns.T, square, rss[:, None], df)
    return _slopes(xp, xp.einsum("kn,kn->k", Y[traits], columns[chosen]), square[chosen], rss[traits], df)


def masked_products(library, X, y, columns, rare=False, block=None):
    """Each column's own rows give its cross products. For `rare` gaps, SciPy subtracts those of the missing rows."""
    xp, (n, p) = library.xp, X.shape
    both = xp.concatenate([X, y[:, None]], axis=1)
    pairs = (both[:, :, None] * both[:, None, :]).reshape(n, -1)
    total = pairs.sum(0)

    def sums(columns):
        present = columns != MISSING
        if rare:
            places = np.divmod(np.flatnonzero(~present), n)
            gaps = scipy.sparse.csr_array((np.ones(len(places[0])), places), columns.shape)
            gram, nobs = total - gaps @ pairs, n - np.diff(gaps.indptr)
        else:
            gram, nobs = xp.asarray(present, dtype=X.dtype) @ pairs, present.sum(-1)
        columns = xp.asarray(columns * present, dtype=X.dtype)
        return gram.reshape(-1, p + 1, p + 1), columns @ both, library.squares(columns), nobs

    gram, crossed, squares, nobs = _in_blocks(xp, sums, columns, block)
    sides = xp.stack([gram[:, :p, p], crossed[:, :p]], axis=-1)
    explained = sides.swapaxes(1, 2) @ xp.linalg.solve(gram[:, :p, :p], sides)
    along, rss = crossed[:, p] - explained[:, 0, 1], gram[:, p, p] - explained[:, 0, 0]
    return _slopes(xp, along, squares - explained[:, 1, 1], rss, nobs - p - 1)


def _write_plink(folder, X, y, genotypes):
    """PLINK 1's binary files, with the phenotype and the covariates beside them. PLINK adds the intercept."""
    count, n = genotypes.shape
    # Two bits for 0, 1 and 2 copies of the first allele, and last for a gap.
    codes = np.pad(np.array([3, 2, 0, 1], np.uint8)[genotypes], ((0, 0), (0, -n % 4)))
    packed = codes[:, 0::4] | codes[:, 1::4] << 2 | codes[:, 2::4] << 4 | codes[:, 3::4] << 6
    (folder / "data.bed").write_bytes(b"\x6c\x1b\x01" + packed.tobytes())
    (folder / "data.bim").write_text("".join(f"1 v{j} 0 {j + 1} A C\n" for j in range(count)))
    (folder / "data.fam").write_text("".join(f"{i} {i} 0 0 0 -9\n" for i in range(1, n + 1)))
    people = np.arange(1, n + 1)
    for name, values in [("pheno", y), ("covar", X[:, 1:])]:
        np.savetxt(folder / name, np.column_stack([people, people, values]), "%.17g")


def plink2(X, y, genotypes, logistic=False):
    """Write the files, and return the call that runs ``plink2 --glm`` on them and reads its table."""
    folder = Path(tempfile.mkdtemp())
    command = ["plink2", "--bfile", "data", "--pheno", "pheno", "--covar", "covar", "--out", "scan", "--silent"]
    command += ["--glm", "hide-covar", "omit-ref", "cols=beta,se", "--threads", str(os.cpu_count()), "--memory", "2000"]

    table = folder / f"scan.PHENO1.glm.{'logistic.hybrid' if logistic else 'linear'}"

    def call():
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        return np.hsplit(np.loadtxt(table, usecols=(-2, -1), ndmin=2), 2)

    weakref.finalize(call, shutil.rmtree, folder)
    _write_plink(folder, X, y + logistic, genotypes)  # controls are 1, and cases 2
    return call
