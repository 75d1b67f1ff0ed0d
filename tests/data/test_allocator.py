import platform

import pytest

from tests.helpers.support import run_python

COUNT_PAGE_FAULTS = """
import resource, keras, numpy as np
from tf_nlm.data.keras_datasets import create_regenerating_dataset
list(create_regenerating_dataset(lambda: [({"ids": np.zeros((1, 1))}, np.zeros(1))]))
size = 2**25  # Larger than any free chunk that the imports leave.
b"x" * size
before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
for _ in range(20):
    b"x" * size
print(resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the settings are glibc's")
@pytest.mark.parametrize("is_tuned", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_dataset_leaves_freed_memory_reusable_unless_user_tuned_malloc(is_tuned):
    env = {"MALLOC_MMAP_THRESHOLD_": "131072"} if is_tuned else {}
    page_faults = int(run_python(COUNT_PAGE_FAULTS, env=env).stdout)
    assert (page_faults > 5000) == is_tuned
