"""The product of two small matrices, on one thread."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def product(left: NDArray[Any], right: NDArray[Any]) -> NDArray[Any]:
    """`left @ right`. That would go to BLAS, whose threads wait for each other: on a busy machine, 20 times as long."""
    return np.asarray(np.einsum("ij,jk->ik", left, np.ascontiguousarray(right)))
