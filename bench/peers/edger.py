"""edgeR's quasi-likelihood test, in an R process that has loaded the package and the counts before it is timed."""

import shutil
import subprocess
import tempfile
import weakref
from functools import cache
from pathlib import Path

import numpy as np

# Each line on the input asks for one analysis, and gets one line in answer. The test needs no dispersion for each gene.
_SCRIPT = """
suppressMessages(library(edgeR))
X <- as.matrix(read.table("X"))
study <- DGEList(as.matrix(read.table("counts")), lib.size = exp(scan("offset", quiet = TRUE)))
requests <- file("stdin", "r")
while (length(readLines(requests, 1))) {
    test <- glmQLFTest(glmQLFit(estimateDisp(study, X, tagwise = FALSE), X))$table
    writeBin(c(test$logFC * log(2), p.adjust(test$PValue, "BH")), "answer")
    cat("done\\n")
    flush(stdout())
}
"""


@cache
def is_installed():
    command = ["Rscript", "-e", 'quit(status = !nzchar(system.file(package = "edgeR")))']
    return bool(shutil.which("Rscript")) and not subprocess.run(command, capture_output=True, check=False).returncode


def _stop(process, folder):
    process.communicate()
    shutil.rmtree(folder)


def quasi_likelihood(X, counts, offset):
    """Start R, and return the call that gives each gene's last coefficient and adjusted p-value."""
    folder = Path(tempfile.mkdtemp())
    for name, values in [("X", X), ("counts", counts), ("offset", offset)]:
        np.savetxt(folder / name, values, "%.17g")
    (folder / "serve.R").write_text(_SCRIPT)
    process = subprocess.Popen(["Rscript", "serve.R"], cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def call():
        process.stdin.write(b"\n")
        process.stdin.flush()
        if process.stdout.readline().strip() != b"done":
            raise RuntimeError("R gave no answer")
        return tuple(np.fromfile(folder / "answer").reshape(2, -1))

    weakref.finalize(call, _stop, process, folder)
    return call
