// wscnet_cuda._C: reports how the kernel libraries were built. setup.py supplies the values.
#include <pybind11/pybind11.h>

namespace py = pybind11;

PYBIND11_MODULE(_C, module) {
  module.def("build_info", [] {
    py::dict info;
    info["compiler"] = __VERSION__;
    info["torch_version"] = WSC_TORCH_VERSION;
    info["cpu_variants"] = py::str(WSC_CPU_VARIANTS).attr("split")();
    info["cuda_version"] = WSC_CUDA_VERSION;
    info["cuda_architectures"] = py::str(WSC_CUDA_ARCHITECTURES).attr("split")();
    return info;
  });
}
