"""Trained models as flat arrays, their file format, and explanations."""

import copyreg

from gbdist.model import file
from gbdist.model.container import NewerFormatError
from gbdist.model.model import Model

__all__ = ["Model", "NewerFormatError"]

# A model is pickled as the bytes of its file, so pickles outlive changes to its classes.
copyreg.pickle(Model, lambda model: (file.from_bytes, (file.to_bytes(model),)))
