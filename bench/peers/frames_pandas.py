"""pandas with statsmodels, given arrays: its formula interface is several times slower."""

from functools import partial

import numpy as np
import pandas as pd
import statsmodels.api as sm
from statsmodels.regression.rolling import RollingOLS

bind = partial


def groups(frame, terms):
    def fit(rows):
        result = sm.OLS(rows["y"].to_numpy(), rows[["one", *terms]].to_numpy()).fit()
        return pd.Series(np.concatenate([result.params, result.bse]))

    return tuple(np.hsplit(frame.assign(one=1.0).groupby("key").apply(fit).to_numpy(), 2))


def rolling(X, y, window):
    result = RollingOLS(y, X, window).fit()
    return result.params[window - 1 :], result.bse[window - 1 :]


def rolling_coefficients(X, y, window):
    return (RollingOLS(y, X, window).fit(params_only=True).params[window - 1 :],)
