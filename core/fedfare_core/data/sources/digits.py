"""scikit-learn's 1,797 digits of 8 × 8 pixels, which come with the library."""

import numpy as np

from fedfare_core.data.samples import Samples, Source
from fedfare_core.data.sources.arrays import ArrayFeatures


def read_digits() -> Source:
    from sklearn.datasets import load_digits

    def place(row: int) -> str:
        return f"digits, row {row + 1}"

    pixels, labels = load_digits(return_X_y=True)
    images = np.reshape(pixels, (-1, 1, 8, 8))
    features = ArrayFeatures("digits", images.__getitem__, place, divide_by=16)
    return Source(Samples(features, labels, "y", place))
