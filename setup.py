"""Builds the kernels in custom_ops/ and packages the zoo."""

import os
import platform
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distribution
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

SOURCES = Path("custom_ops")
CPU_SOURCE_NAMES = [
    "linear_cross_entropy",
    "softmax_cross_entropy",
    "lstm",
    "dense",
    "attention",
    "word_vectors",
    "context",
]
COMMON_FLAGS = ["-std=c++17", "-O3", "-DNDEBUG", "-I."]
HOST_FLAGS = ["-fPIC", "-fvisibility=hidden", "-ffp-contract=fast", "-Wall"]
INSTRUCTION_SETS: dict[str, list[str]] = {"baseline": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS |= {"avx2": ["-mavx2", "-mfma"], "avx512": ["-mavx512f", "-mfma"]}

TENSORFLOW = distribution("tensorflow")
TENSORFLOW_ROOT = Path(str(TENSORFLOW.locate_file("tensorflow")))
# The flags of tf.sysconfig, without the cost of importing TensorFlow.
TENSORFLOW_FLAGS = [
    f"-isystem{TENSORFLOW_ROOT / 'include'}",
    "-D_GLIBCXX_USE_CXX11_ABI=1",
    "-DEIGEN_MAX_ALIGN_BYTES=64",
]
# TensorFlow exports cuBLAS and loads it on first use, so the kernels share its copy.
CUBLAS_FLAGS = [f"-I{TENSORFLOW_ROOT / 'include/third_party/gpus/cuda/include'}"]
CUDA_TARGETS = [
    "-gencode=arch=compute_80,code=sm_80",
    "-gencode=arch=compute_90,code=[sm_90,compute_90]",
]


def get_cpu_commands(compiler: str) -> dict[str, list[str]]:
    """Returns the compile command of each object file, the slowest first."""
    host = [compiler, *COMMON_FLAGS, *HOST_FLAGS, "-c"]
    commands = {
        name: [*host, *TENSORFLOW_FLAGS, "-O1", f"{SOURCES}/tensorflow/{name}.cc"]
        for name in ("cpu_ops", "op_definitions")
    }
    for name in CPU_SOURCE_NAMES:
        commands[name] = [*host, f"{SOURCES}/cpu/{name}.cc"]
    for name, flags in INSTRUCTION_SETS.items():
        defines = [f"-DTF_NLM_MICROKERNEL_TABLE=k{name.title()}", f'-DTF_NLM_ISA_NAME="{name}"']
        commands[name] = [*host, *flags, *defines, f"{SOURCES}/cpu/microkernel_table.cc"]
    return commands


def get_cuda_commands(compiler: str, nvcc: str) -> dict[str, list[str]]:
    host = [compiler, *COMMON_FLAGS, *HOST_FLAGS, "-c"]
    device = [nvcc, *COMMON_FLAGS, *CUDA_TARGETS, "-Xcompiler=-fPIC,-fvisibility=hidden", "-c"]
    return {
        "gpu_ops": [*host, *TENSORFLOW_FLAGS, "-O1", f"{SOURCES}/tensorflow/gpu_ops.cc"],
        "cuda_kernels": [*device, f"{SOURCES}/cuda/kernels.cu"],
        "blas": [*device, *CUBLAS_FLAGS, f"{SOURCES}/cuda/blas.cc"],
    }


def get_cuda_library_flags(nvcc: str) -> list[str]:
    """Returns the `-L` flags of the CUDA runtime, parsed from a dry run of `nvcc`."""
    dry_run = subprocess.run([nvcc, "--dryrun", "any.o"], capture_output=True, text=True)
    return [f"-L{directory}" for directory in re.findall(r'"-L([^"]+)"', dry_run.stderr)]


def run_command(command: list[str]) -> None:
    try:
        subprocess.run(command, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise CompileError(f"cannot build the native kernels: {error}") from error


class BuildKernels(build_ext):
    """Builds a TensorFlow op library, which is not a Python extension and needs per-file flags."""

    def get_ext_filename(self, fullname: str) -> str:
        return f"{fullname.replace('.', os.sep)}.so"

    def build_extension(self, ext: Extension) -> None:
        compiler = os.environ.get("CXX", "c++")
        library = Path(self.get_ext_fullpath(ext.name))
        library.parent.mkdir(parents=True, exist_ok=True)
        objects = self.compile(get_cpu_commands(compiler))
        link = ["-shared", "-s", f"-L{TENSORFLOW_ROOT}", "-l:libtensorflow_framework.so.2"]
        link += ["-Wl,--no-undefined", "-o", str(library)]
        if nvcc := shutil.which(os.environ.get("NVCC", "nvcc")):
            try:
                objects_with_cuda = objects + self.compile(get_cuda_commands(compiler, nvcc))
                # The static runtime needs no driver until a kernel runs.
                # Hidden and linked first, its symbols cannot clash with TensorFlow's runtime.
                runtime = ["-lcudart_static", "-Wl,--exclude-libs,ALL", "-ldl", "-lrt", "-pthread"]
                return run_command(
                    [compiler, *objects_with_cuda, *get_cuda_library_flags(nvcc), *runtime, *link]
                )
            except CompileError as error:
                if not ext.optional:
                    raise
                self.warn(f"building without CUDA: {error}")
        return run_command([compiler, *objects, *link])

    def compile(self, commands: dict[str, list[str]]) -> list[str]:
        Path(self.build_temp).mkdir(parents=True, exist_ok=True)
        outputs = {f"{self.build_temp}/{name}.o": command for name, command in commands.items()}
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            full_commands = [[*command, "-o", output] for output, command in outputs.items()]
            list(pool.map(run_command, full_commands))
        return list(outputs)


# The name includes the TensorFlow version, so that a mismatch is detected before loading.
kernels = Extension(
    "tf_nlm.ops._kernels_tf_" + "_".join(TENSORFLOW.version.split(".")[:2]),
    sources=[],
    optional=not os.environ.get("TF_NLM_REQUIRE_NATIVE"),
)

setup(
    packages=[*find_packages(include=["tf_nlm*"]), "tf_nlm.zoo.entries"],
    package_dir={"tf_nlm.zoo.entries": "zoo"},
    package_data={"tf_nlm": ["py.typed"], "tf_nlm.zoo.entries": ["*/*"]},
    include_package_data=False,
    ext_modules=[kernels] if sys.platform == "linux" else [],
    cmdclass={"build_ext": BuildKernels},
)
