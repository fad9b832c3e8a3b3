"""What makes a dataclass of parameters a public estimator, with the shared documentation."""

import inspect
from typing import TypeVar

from gbdist.estimators.aliases import explaining_unknown_names

EstimatorType = TypeVar("EstimatorType", bound=type)

_PARAMETERS = """\
n_estimators : int, default=100
    The most rounds. A round adds one tree for each output.
learning_rate : float, default=0.1
    The factor on each leaf's value.
random_state : int, RandomState, Generator or None, default=0
    The seed of every draw. None means 0: a fit is never irreproducible.
warm_start : bool, default=False
    Whether `fit` adds rounds to the present model, until it has `n_estimators`.
max_depth : int or None, default=6
    From 1 to 64; None means 64.
max_leaves : int, optional
    If given, trees grow best leaf first, and still within `max_depth`.
max_bin : int, default=256
    The most bins of a feature, from 2 to 65536.
min_child_weight : float, default=1
    The least sum of weighted hessians in a leaf.
min_samples_leaf : int, default=1
    The least number of rows in a leaf.
reg_lambda : float, default=1
    The L2 penalty on leaf values.
reg_alpha : float, default=0
    The L1 penalty on leaf values.
gamma : float, default=0
    The least gain of a split.
subsample : float, default=1
    The share of rows drawn for each round.
colsample_bytree : float, default=1
    The share of features drawn for each tree.
colsample_bynode : float, default=1
    The share of the tree's features drawn for each node.
categorical_features : "from_dtype", list or None, default="from_dtype"
    By default the category, text and boolean columns. Otherwise all the categorical
    columns, by name, by index or as a mask.
monotone_constraints : list or dict, optional
    1 (rising), -1 (falling) or 0 for each feature, or for some by name or index.
interaction_constraints : list of lists, optional
    Groups of features, by name or index. The splits on a path stay within one group.
eval_metric : str, callable or list of those, optional
    What to record on the eval sets; by default the objective's own. A callable is
    ``f(y, predictions[, sample_weight])``. The last one decides early stopping.
early_stopping_rounds : int, optional
    Stop after this many rounds with no improvement, and predict from the best round.
validation_fraction : float, optional
    The share of the rows (of each class; of the queries) to hold out as the eval set.
callbacks : list of callable, optional
    Each ``f(state)`` runs on every rank after each round, with ``state.iteration``,
    ``state.rank`` and ``state.metrics``. A true result on any rank stops all.
verbose : bool or None, default=None
    Whether to show a progress bar. None shows it on a terminal after three seconds.
device : str or list of str, default="auto"
    "cpu", "cuda", "cuda:1" or a list of GPUs. "auto" takes GPUs if each worker can have
    its own. Like the parameters below, it never changes the model.
n_workers : int, optional
    By default one on the CPU, one for each listed GPU, or as many as the data keeps busy.
launcher : {"threads", "processes"}, default="threads"
    What the workers on this machine are.
n_jobs : int, optional
    The threads of each worker; by default its share of the cores.
timeout : float or datetime.timedelta, optional
    The longest wait for other workers or a GPU; by default 30 minutes, and 10 on GPUs.
checkpoint_dir : str or path-like, optional
    Where to write checkpoints. A rerun resumes from the newest.
checkpoint_every : int, default=10
    The rounds between checkpoints.
max_restarts : int, default=0
    How often processes and Dask workers that die are replaced or dropped."""

_ATTRIBUTES = """\
model_ : Model
    The trees. ``model_.fingerprint()`` is a SHA-256 of what determines predictions.
n_features_in_ : int
    The number of columns of X.
feature_names_in_ : ndarray of str
    Their names, if X had any.
n_iter_ : int
    The number of rounds that were trained.
best_iteration_ : int
    The last round that predictions use, from 0.
evals_result_ : dict
    ``evals_result_["validation_0"][metric]`` lists the metric after each round.
feature_importances_ : ndarray of shape (n_features,)
    Each feature's share of the total gain."""


def published(cls: EstimatorType) -> EstimatorType:
    text = inspect.cleandoc(cls.__doc__ or "")
    cls.__doc__ = text.replace("<parameters>", _PARAMETERS).replace("<attributes>", _ATTRIBUTES)
    cls.__init__ = explaining_unknown_names(cls.__init__)  # type: ignore[misc]
    cls.__module__ = "gbdist"  # Pickles name it, and so must outlive any move of the class.
    return cls
