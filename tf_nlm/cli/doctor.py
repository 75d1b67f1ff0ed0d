"""`tf-nlm doctor`, which reports the environment and verifies the kernels."""

import platform
from argparse import Namespace

import tf_nlm

TOLERANCES = {"float32": 1e-4, "bfloat16": 2e-2, "float16": 4e-3}


def run_diagnostics(options: Namespace) -> int:
    """Report the active cross-entropy implementation, and verify the native kernels."""
    import keras
    import tensorflow as tf

    from tf_nlm.ops import cuda_support, dispatch, library, runtime, self_check

    gpus = tf.config.get_visible_devices("GPU")
    print(f"tf_nlm {tf_nlm.__version__}, Python {platform.python_version()}, {platform.machine()}")
    print(f"TensorFlow {tf.__version__}, Keras {keras.__version__}, GPUs: {len(gpus)}")
    reason = dispatch.get_fallback_reason()
    print(f"cross-entropy: {f'portable, because {reason}' if reason else 'native'}")
    print("under XLA and in exports: portable")
    if library.load().load_error:
        return 1
    try:
        selected, supported = runtime.get_instruction_sets()
    except tf.errors.InvalidArgumentError as error:
        raise ValueError(error.message.rpartition("}} ")[2]) from error
    print(f"CPU kernels: {selected} (this processor has {', '.join(supported)})")
    has_cuda = runtime.has_cuda_kernels()
    if has_cuda and (reason := cuda_support.find_unsupported_reason()):
        print(f"CUDA kernels: built, but unusable, because {reason}")
        has_cuda = False
    else:
        print(f"CUDA kernels: {'built' if has_cuda else 'not built'}")

    all_passed = True
    for device in ["CPU", "GPU"] if gpus and has_cuda else ["CPU"]:
        for dtype, tolerance in TOLERANCES.items():
            relative_error = self_check.compute_max_relative_error(device, dtype)
            all_passed &= relative_error < tolerance
            status = "ok" if relative_error < tolerance else "FAILED"
            print(f"{device} {dtype} against portable: {status}, max error {relative_error:.1e}")
    return 0 if all_passed else 1
