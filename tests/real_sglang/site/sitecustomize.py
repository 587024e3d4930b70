"""Lets SGLang be imported without the two CUDA-only packages that it names. Using anything of theirs raises."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

ABSENT = ("sgl_kernel", "torchvision")
CALLS_THEM_AT_IMPORT = ("sglang.srt.multimodal.exact_gpu_image_preprocess",)


class _Absent(type):
    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _Absent(f"{cls.__name__}.{name}", (), {})

    def __call__(cls, *arguments, **keywords):
        raise RuntimeError(f"{cls.__name__} is not installed")


class _Package(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _Absent(f"{self.__name__}.{name}", (), {})


class _Finder:
    def find_spec(self, name, path, target=None):
        # Whoever only asks whether the package is there, as Transformers does, is told the truth.
        asking = sys._getframe(2).f_code.co_name == "find_spec"
        is_absent = name.partition(".")[0] in ABSENT or name in CALLS_THEM_AT_IMPORT
        return ModuleSpec(name, self, is_package=True) if is_absent and not asking else None

    def create_module(self, spec):
        return _Package(spec.name)

    def exec_module(self, module):
        pass


sys.meta_path.insert(0, _Finder())
