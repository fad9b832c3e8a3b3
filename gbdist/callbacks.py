"""Helpers for the functions that a fit calls after each round."""

from gbdist.training.progress import Callback, InCaller

__all__ = ["in_caller"]


def in_caller(function: Callback) -> Callback:
    """Make a callback run once a round, in the thread that called `fit` or `gbdist.cv`.

    The function is never copied to a worker, so it may use an Optuna trial, an MLflow run or any
    other object of the caller's. The workers wait for it, for at most the fit's `timeout`. A
    restart does not repeat a round's call. With `comm`, every rank is a caller, and runs its own.

    Parameters
    ----------
    function : callable
        ``f(state)``, which gets rank 0's `gbdist.RoundState`. If it returns True, the fit stops
        after this round. If it raises, the workers end and `fit` raises that same exception.

    Returns
    -------
    callable
        An item for the estimator's `callbacks`.

    Examples
    --------
    >>> import gbdist
    >>> seen = []
    >>> note = gbdist.callbacks.in_caller(lambda state: seen.append(state.iteration))
    >>> model = gbdist.GBDistRegressor(n_estimators=3, n_workers=2, callbacks=[note])
    >>> _ = model.fit([[0.0], [1.0]] * 50, [0, 10] * 50)
    >>> seen
    [0, 1, 2]
    """
    if not callable(function):
        raise TypeError(f"in_caller takes a function f(state); got {type(function).__name__}.")
    return InCaller(function)
